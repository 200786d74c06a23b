package record

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
)

// Damaged has an error for each record that cannot be read, rails records too.
func (s Store) Damaged() []error {
	_, damaged, _ := s.scan()
	paths, _ := filepath.Glob(filepath.Join(string(s), "rails", "*.json"))
	for _, path := range paths {
		if _, err := readRails(path); err != nil {
			damaged = append(damaged, err)
		}
	}
	return damaged
}

// Salvage gives what can still be made out of a record that Read refuses: the fields
// before the damage. It may be nothing but the key.
func (s Store) Salvage(k Key) *Record {
	r := &Record{}
	b, _ := os.ReadFile(s.path(k))
	d := json.NewDecoder(bytes.NewReader(b))
	for _, err := d.Token(); err == nil && d.More(); {
		var name json.Token
		var value json.RawMessage
		name, err = d.Token()
		if err == nil {
			err = d.Decode(&value)
		}
		// A part that is only half understood would undo the wrong thing.
		field, _ := json.Marshal(map[string]json.RawMessage{fmt.Sprint(name): value})
		if err == nil && json.Unmarshal(field, &Record{}) == nil {
			_ = json.Unmarshal(field, r)
		}
	}
	r.Key = k
	r.upgrade()
	return r
}
