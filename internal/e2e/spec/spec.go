// Package spec holds JSON to OpenAI's published OpenAPI documents, which are kept outside the repository.
package spec

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"go.yaml.in/yaml/v3"

	"github.com/shunt/shunt/internal/e2e/scripted"
)

// Spec is one document.
type Spec struct {
	schemas  map[string]any
	compiler *jsonschema.Compiler
}

// Load reads a file of ../shared/data/openapi, and skips the test if it is absent.
func Load(t *testing.T, name string) *Spec {
	t.Helper()
	data, err := os.ReadFile(scripted.Path("../shared/data/openapi/" + name))
	if errors.Is(err, fs.ErrNotExist) {
		t.Skipf("OpenAI's spec is not at ../shared/data/openapi/%s", name)
	}
	var document any
	if err == nil && filepath.Ext(name) == ".yaml" {
		err = yaml.Unmarshal(data, &document)
	} else if err == nil {
		document, err = jsonschema.UnmarshalJSON(bytes.NewReader(data))
	}
	if err != nil {
		t.Fatal(err)
	}
	components := document.(map[string]any)["components"].(map[string]any)
	s := &Spec{components["schemas"].(map[string]any), jsonschema.NewCompiler()}
	modernize(s.schemas)
	if err := s.compiler.AddResource("urn:spec", map[string]any{"components": components}); err != nil {
		t.Fatal(err)
	}
	return s
}

// modernize rewrites OpenAPI 3.0's nullable, and drops an anchor of an older draft, neither of which JSON Schema has now.
func modernize(node any) {
	switch node := node.(type) {
	case []any:
		for _, child := range node {
			modernize(child)
		}
	case map[string]any:
		for _, child := range node {
			modernize(child)
		}
		delete(node, "$recursiveAnchor")
		if node["nullable"] == true {
			allowNull(node)
		}
	}
}

func allowNull(schema map[string]any) {
	if kind, ok := schema["type"].(string); ok {
		schema["type"] = []any{kind, "null"}
	}
	if values, ok := schema["enum"].([]any); ok {
		schema["enum"] = append(values, nil)
	}
}

// AllowNull amends the schema at a path of keys, where OpenAI sends a null that its document leaves out.
// It must precede Check.
func (s *Spec) AllowNull(path ...string) {
	schema := s.schemas
	for _, key := range path {
		schema = schema[key].(map[string]any)
	}
	allowNull(schema)
}

// Check fails the test unless data meets the named schema.
func (s *Spec) Check(t *testing.T, name string, data []byte) {
	t.Helper()
	schema, err := s.compiler.Compile("urn:spec#/components/schemas/" + name)
	if err != nil {
		t.Fatal(err)
	}
	value, err := jsonschema.UnmarshalJSON(bytes.NewReader(data))
	if err == nil {
		err = schema.Validate(value)
	}
	if err != nil {
		t.Errorf("%s\nis no %s: %.2000v", data, name, err)
	}
}
