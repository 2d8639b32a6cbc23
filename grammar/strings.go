package grammar

import (
	"regexp"
	"regexp/syntax"
)

const (
	leapYear = `(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)`
	year     = `(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])`
	date     = `(?:` + year + `-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)|` +
		leapYear + `-02-29)`
	hourMinute = `(?:[01]\d|2[0-3]):[0-5]\d`
	timeOfDay  = hourMinute + `:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-]` + hourMinute + `)`
	amount     = `\d{1,9}`
	clockSpan  = `T(?:` + amount + `H(?:` + amount + `M(?:` + amount + `S)?)?|` + amount + `M(?:` + amount + `S)?|` + amount + `S)`
	daySpan    = `(?:` + amount + `Y(?:` + amount + `M(?:` + amount + `D)?)?|` + amount + `M(?:` + amount + `D)?|` + amount + `D)`
	label      = `[a-zA-Z0-9]{1,15}(?:-[a-zA-Z0-9]{1,10}){0,2}|[a-zA-Z0-9]{1,36}`
	hostname   = `(?:` + label + `)(?:\.(?:` + label + `)){0,4}`
	octet      = `(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
	hextet     = `[0-9a-fA-F]{1,4}`
	hextets    = hextet + `(?::` + hextet + `)`
	uriPart    = `(?:[\w.~!$&'()*+,;=:@/-]|%[0-9a-fA-F]{2})*`
)

// formats match the usual spellings of each format, all of them valid.
var formats = map[string]string{
	"date":      date,
	"time":      timeOfDay,
	"date-time": date + `T` + timeOfDay,
	"duration":  `P(?:` + daySpan + `(?:` + clockSpan + `)?|` + clockSpan + `|` + amount + `W)`,
	"email":     `[\w+-]{1,20}(?:\.[\w+-]{1,20}){0,2}@` + hostname,
	"hostname":  hostname,
	"ipv4":      octet + `(?:\.` + octet + `){3}`,
	"ipv6": hextets + `{7}|::(?:` + hextets + `{0,6})?|` + hextets + `{0,6}::|` + hextets + `{0,1}::` + hextets + `{0,4}|` +
		hextets + `{2}::` + hextets + `{0,3}|` + hextets + `{3}::` + hextets + `{0,2}|` + hextets + `{4}::` + hextets + `{0,1}|` +
		hextets + `{5}::` + hextet,
	"uri":  `[a-z][a-z0-9+.-]{0,15}://` + hostname + `(?::\d{1,4})?(?:/` + uriPart + `)?(?:\?` + uriPart + `)?(?:#` + uriPart + `)?`,
	"uuid": `[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}`,
}

// parse returns a pattern's or format's regular expression, and its source.
func (c *compiler) parse(p pattern) (*syntax.Regexp, string) {
	source := p.source
	if p.keyword == "format" {
		if formats[source] == "" {
			p.owner.refuse(p.keyword, "is %.40q, which is not supported", source)
		}
		source = `^(?:` + formats[source] + `)$`
	} else {
		c.spend(2 * min(len(source), maxPatternBytes))
	}
	re, err := parsePattern(source)
	if err != nil {
		p.owner.refuse(p.keyword, "is not supported: %.200v", err)
	}
	return re, source
}

func (c *compiler) matchers(patterns []pattern) []func(string) bool {
	var list []func(string) bool
	for _, p := range patterns {
		_, source := c.parse(p)
		c.spend(len(source))
		list = append(list, regexp.MustCompile(source).MatchString)
	}
	return list
}

// characters matches what stands between a string's quotes.
func (c *compiler) characters(m *schema) *node {
	if len(m.patterns) == 0 {
		return repeat(anyCharacter, m.length.least, m.length.limit())
	}
	p := m.patterns[0]
	for _, other := range m.patterns {
		if other.source != p.source || other.keyword != p.keyword {
			other.owner.refuse(other.keyword, "is not supported together with another pattern or format")
		}
	}
	re, _ := c.parse(p)
	t := translator{spell: inString, classes: c.classes, padding: repeat(anyCharacter, 0, Unbounded), work: &c.work}
	if least, _ := lengths(re); least < m.length.least || m.length.most != endless {
		if re = anchored(re); !confine(re, m.length.least, m.length.most) {
			p.owner.refuse(p.keyword, "is not supported together with this minLength or maxLength; "+
				"write the length into a pattern between ^ and $")
		}
	}
	n, err := t.translate(re, true, true)
	if err != nil {
		p.owner.refuse(p.keyword, "is not supported: %v", err)
	}
	return n
}
