// Package yamlfile reads configuration files. It is apart from package text, so that the CNI plugin starts without YAML.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	goyaml "go.yaml.in/yaml/v3"
	"sigs.k8s.io/yaml"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// Read reads a YAML or JSON file as JSON. What would be dropped or changed in silence is an error:
// a repeated key, a second document, and a number such as 0443, which YAML takes for octal.
// A hexadecimal number under one of hexKeys becomes a string, so that its reader sees how it was written.
func Read(path string, hexKeys ...string) ([]byte, error) {
	source, err := text.ReadFile(path)
	if err != nil {
		return nil, err
	}
	document, err := onlyDocument(source)
	if err != nil {
		return nil, err
	}
	if err := checkNumbers(document); err != nil {
		return nil, err
	}
	if quoteHex(document, hexKeys) {
		source, err = goyaml.Marshal(document)
	}
	if err != nil {
		return nil, err
	}
	return yaml.YAMLToJSONStrict(source)
}

func onlyDocument(source []byte) (*goyaml.Node, error) {
	first := new(goyaml.Node)
	documents := goyaml.NewDecoder(bytes.NewReader(source))
	for n := 1; ; n++ {
		document := new(goyaml.Node)
		err := documents.Decode(document)
		switch {
		case errors.Is(err, io.EOF):
			return first, nil
		case err != nil:
			return nil, err
		case n == 1:
			first = document
		case document.Content[0].ShortTag() != "!!null":
			return nil, fmt.Errorf(`only the first YAML document is read, and document %d is not empty: `+
				`join them, without the "---" between`, n)
		}
	}
}

var leadingZero = regexp.MustCompile(`^[-+]?0[0-9_]+$`)

func isUnquoted(node *goyaml.Node) bool { return node.Kind == goyaml.ScalarNode && node.Style == 0 }

func checkNumbers(node *goyaml.Node) error {
	if isUnquoted(node) && leadingZero.MatchString(node.Value) {
		return fmt.Errorf("line %d: YAML reads %.20s as octal: leave out the leading zero, or put it in quotes",
			node.Line, node.Value)
	}
	for _, child := range node.Content {
		if err := checkNumbers(child); err != nil {
			return err
		}
	}
	return nil
}

func quoteHex(node *goyaml.Node, keys []string) (changed bool) {
	for i, child := range node.Content {
		isValue := node.Kind == goyaml.MappingNode && i%2 == 1
		isHex := isUnquoted(child) && strings.HasPrefix(strings.ToLower(child.Value), "0x")
		if isValue && isHex && slices.Contains(keys, strings.ToLower(node.Content[i-1].Value)) {
			child.SetString(child.Value)
			child.Style = goyaml.DoubleQuotedStyle
			changed = true
		}
		if quoteHex(child, keys) {
			changed = true
		}
	}
	return changed
}
