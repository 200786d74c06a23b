package cni

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/gsi/mad"
)

// object reads the keys of one JSON object, and keeps the first error with its key.
type object struct {
	prefix string
	values map[string]json.RawMessage
	known  []string
	err    *error
}

func (o *object) fail(key, format string, args ...any) {
	if *o.err == nil {
		*o.err = fmt.Errorf("%s%s: %s", o.prefix, key, fmt.Sprintf(format, args...))
	}
}

// raw ignores case, as Go's JSON does for the plugins that we replace.
func (o *object) raw(key string) json.RawMessage {
	o.known = append(o.known, key)
	v, found := o.values[key]
	for _, other := range slices.Sorted(maps.Keys(o.values)) {
		if !found && strings.EqualFold(other, key) {
			v, found = o.values[other], true
		}
	}
	if string(v) == "null" {
		return nil
	}
	return v
}

func (o *object) child(key string) *object {
	c := &object{prefix: o.prefix + key + ".", err: o.err}
	if v := o.raw(key); v != nil && json.Unmarshal(v, &c.values) != nil {
		o.fail(key, "write an object")
	}
	return c
}

// text takes a number or a boolean as its spelling, since YAML quotes unevenly.
func (o *object) text(key string) string {
	v := o.raw(key)
	s := string(v)
	if json.Unmarshal(v, &s) != nil && strings.ContainsAny(s, "[{") {
		o.fail(key, "write a single value")
		return ""
	}
	return strings.TrimSpace(s)
}

func (o *object) number(key string, low, high int) (n int, given bool) {
	s := o.text(key)
	f, err := strconv.ParseFloat(s, 64)
	if s != "" && (err != nil || f != math.Trunc(f) || f < float64(low) || f > float64(high)) {
		o.fail(key, "%q is not a whole number from %d to %d", s, low, high)
		return 0, false
	}
	return int(f), s != ""
}

// choice gives the index of the value among the choices, or -1.
func (o *object) choice(key string, choices ...string) int {
	s := o.text(key)
	i := slices.Index(choices, strings.ToLower(s))
	if s != "" && i < 0 {
		o.fail(key, "%q is not one of %s", s, strings.Join(choices, ", "))
	}
	return i
}

func (o *object) flag(key string) (on, given bool) {
	i := o.choice(key, "on", "off", "true", "false")
	return i%2 == 0, i >= 0
}

func (o *object) isOn(key string) bool {
	on, _ := o.flag(key)
	return on
}

// pkey is zero if there is none. It names a partition however it is written; membership has a key of its own.
func (o *object) pkey(key string) mad.PKey {
	v := o.raw(key)
	if v == nil || string(v) == `""` {
		return 0
	}
	var pkey mad.PKey
	if err := pkey.UnmarshalJSON(v); err != nil {
		o.fail(key, "%v", err)
		return 0
	}
	return pkey | mad.FullMember
}

func parsed[T any](o *object, key string, parse func(string) (T, error)) (v T) {
	if s := o.text(key); s != "" {
		var err error
		v, err = parse(s)
		if err != nil {
			o.fail(key, "%v", err)
		}
	}
	return v
}

// envArgs makes an object of CNI_ARGS.
func envArgs(args string, err *error) *object {
	o := &object{prefix: "CNI_ARGS ", values: map[string]json.RawMessage{}, err: err}
	for pair := range strings.SplitSeq(args, ";") {
		key, value, _ := strings.Cut(pair, "=")
		o.values[key], _ = json.Marshal(value)
	}
	return o
}
