package cuda

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// kernel is an instance of the function template in kernels/NAME.cu. A launcher in STEM.go names only kernels that are
// called STEM or STEM_*.
type kernel struct {
	name   string
	shape  string // its template argument, as in "kHidden=64 kPick=true"
	shared int    // the bytes of dynamic shared memory that it takes
	// The percentage of a multiprocessor's most shared memory that it asks for, or 0 to leave that to the driver. The rest is L1 cache.
	carveout int
}

// constants are members of a kernel's Shape: integers and booleans, by their names in C++.
type constants map[string]any

// newKernel returns the instance whose Shape has the members of all the sets.
func newKernel(name string, sets ...constants) kernel {
	var members []string
	for _, set := range sets {
		for _, key := range slices.Sorted(maps.Keys(set)) {
			members = append(members, fmt.Sprintf("%s=%v", key, set[key]))
		}
	}
	return kernel{name: name, shape: strings.Join(members, " ")}
}

func (k kernel) String() string { return fmt.Sprintf("%s(%s)", k.name, k.shape) }

// declareShape returns the kernel's shape as a C++ struct.
func (k kernel) declareShape(name string) string {
	var source strings.Builder
	for member := range strings.FieldsSeq(k.shape) {
		fmt.Fprintf(&source, "  static constexpr auto %s;\n", member)
	}
	return fmt.Sprintf("struct %s {\n%s};\n", name, &source)
}

// source returns what NVRTC compiles. Taking the template's address is what instantiates it.
func (k kernel) source() string {
	return fmt.Sprintf("#include \"%s.cu\"\n%sstatic void instantiate() { auto* instance = &%[1]s<Shape>; }\n", k.name, k.declareShape("Shape"))
}

// entryPoint returns the mangled name of the one kernel in a cubin.
func (k kernel) entryPoint(cubin []byte) (string, error) {
	sections, err := codeSections(cubin)
	if err != nil {
		return "", fmt.Errorf("%v: %w", k, err)
	}
	prefix := fmt.Sprintf(".text._Z%d%sI", len(k.name), k.name) // NAME<...>, as the Itanium C++ ABI writes it
	for _, section := range sections {
		if strings.HasPrefix(section.Name, prefix) {
			return strings.TrimPrefix(section.Name, ".text."), nil
		}
	}
	return "", fmt.Errorf("the cubin of %v has no instance of that template", k)
}
