package grammar

import (
	"encoding/binary"
	"slices"
)

// conjunction is schemas that a value must satisfy together, with $ref and allOf followed.
type conjunction struct {
	schemas []*schema  // those with keywords of their own
	open    []*options // those of which a branch is still to be chosen
	seen    []int      // the ids of all the schemas that it has taken in
}

// conjoin returns c with more schemas, any of which may be nil.
func (r *reader) conjoin(c conjunction, more ...*schema) conjunction {
	c = conjunction{slices.Clone(c.schemas), slices.Clone(c.open), slices.Clone(c.seen)}
	r.spend(1 + len(c.seen)/4)
	for todo := slices.Clone(more); len(todo) > 0; todo = todo[1:] {
		s := todo[0]
		if r.spend(1 + len(c.seen)/64); s == nil || slices.Contains(c.seen, s.id) {
			continue
		}
		c.seen, c.open, todo = append(c.seen, s.id), append(c.open, s.options...), append(todo, s.all...)
		if !s.plain {
			c.schemas = append(c.schemas, s)
		}
	}
	return c
}

// key is equal for conjunctions with the same keywords and open choices.
func (c conjunction) key() string {
	var ids []int
	for _, s := range c.schemas {
		ids = append(ids, s.id)
	}
	for _, o := range c.open {
		ids = append(ids, o.id)
	}
	slices.Sort(ids)
	var key []byte
	for _, id := range ids {
		key = binary.AppendUvarint(key, uint64(id))
	}
	return string(key)
}

// merge returns the conjunction's keywords as one schema's, but for subschemas, which stay with their owners.
// Its names include the required ones.
func (r *reader) merge(c conjunction) *schema {
	m, named := &schema{types: allTypes, length: anySpan, count: anySpan}, map[string]bool{}
	for _, s := range c.schemas {
		r.spend(1 + len(s.names) + len(s.required))
		if s.constants != nil && m.constants != nil {
			r.spend(len(m.constants.keys))
		}
		m.types, m.constants = m.types&s.types, m.constants.and(s.constants)
		m.length, m.count = m.length.and(s.length), m.count.and(s.count)
		m.bounds, m.patterns = append(m.bounds, s.bounds...), append(m.patterns, s.patterns...)
		m.names, m.required = append(m.names, s.names...), append(m.required, s.required...)
	}
	m.names = slices.DeleteFunc(append(m.names, m.required...), func(name string) bool {
		twice := named[name]
		named[name] = true
		return twice
	})
	slices.Sort(m.required)
	return m
}

func (s *schema) requires(name string) bool {
	_, found := slices.BinarySearch(s.required, name)
	return found
}

// below returns the conjunction of one subschema from each of c's schemas.
func (r *reader) below(c conjunction, pick func(*schema) *schema) conjunction {
	subs := make([]*schema, len(c.schemas))
	for i, s := range c.schemas {
		subs[i] = pick(s)
	}
	return r.conjoin(conjunction{}, subs...)
}

func (r *reader) property(c conjunction, name string) conjunction {
	return r.below(c, func(s *schema) *schema {
		if p := s.properties[name]; p != nil {
			return p
		}
		return s.additional
	})
}

func (r *reader) item(c conjunction, i int) conjunction {
	return r.below(c, func(s *schema) *schema {
		if i < len(s.prefix) {
			return s.prefix[i]
		}
		return s.items
	})
}

// outline is what tells the branches of a oneOf apart.
type outline struct {
	*schema                     // merged
	members map[string]*outline // of the required properties
}

func (r *reader) outline(c conjunction, depth int) *outline {
	o := &outline{r.merge(c), map[string]*outline{}}
	if o.constants != nil {
		r.spend(len(o.constants.keys))
		var used types
		for _, v := range o.constants.values {
			used |= typeOf(v)
		}
		o.types &= used
	}
	if depth > 0 {
		for _, name := range o.required {
			o.members[name] = r.outline(r.property(c, name), depth-1)
		}
	}
	return o
}

// disjoint reports whether types, constants or required properties show that no value fits both outlines.
func (r *reader) disjoint(a, b *outline) bool {
	r.spend(1)
	common := a.types & b.types
	if a.constants != nil && b.constants != nil {
		r.spend(len(a.constants.keys) / 8)
		return common == 0 || len(a.constants.and(b.constants).keys) == 0
	}
	return common == 0 || common == typeObject && slices.ContainsFunc(a.required, func(name string) bool {
		r.spend(1)
		return a.members[name] != nil && b.members[name] != nil && r.disjoint(a.members[name], b.members[name])
	})
}

// checkExclusive refuses a oneOf that an anyOf cannot stand for.
func (r *reader) checkExclusive(o *options, branches []conjunction) {
	const depth = 2
	var outlines []*outline
	for i, c := range branches {
		outlines = append(outlines, r.outline(c, depth))
		for j := range i {
			if !r.disjoint(outlines[j], outlines[i]) {
				o.owner.refuse("oneOf", "is supported only where branches differ in type, in constants or in those of a required "+
					"property, and %d and %d do not; use anyOf", j, i)
			}
		}
	}
}

// checkCycles refuses a schema that refers to itself for the very same value, which means nothing.
func checkCycles(s *schema, done map[*schema]bool) {
	finished, started := done[s]
	if finished {
		return
	} else if started {
		s.refuse("$ref", "leads back to itself without entering an object or array")
	}
	done[s] = false
	for _, sub := range s.all {
		checkCycles(sub, done)
	}
	for _, o := range s.options {
		for _, sub := range o.branches {
			checkCycles(sub, done)
		}
	}
	done[s] = true
}
