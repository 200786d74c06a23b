package podqueue

import (
	"encoding/binary"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/codec"
)

// Grant tells the library what it may do for one ID without asking.
type Grant struct {
	ID uint32
	// Reported counts the ID's events that the program has had, with the one that brings the grant.
	Reported uint32
	// Seq is the last call that had run. A later call on the ID outdates the grant.
	Seq uint32
	// Generation and Version are those of Memory and of the ID's Channel.
	Generation, Version uint32
	// Class picks those of Memory.Rules that apply besides Rules.
	Class Class
	Rules []byte
	// Answers has for each query its command, argument and length, of 32 bits each, and its response.
	Answers []byte
}

// Walk reads or writes a grant, which ends its message.
func (g *Grant) Walk(c *codec.Coder) {
	for _, field := range [...]*uint32{&g.ID, &g.Reported, &g.Seq, &g.Generation, &g.Version} {
		codec.Int(c, field)
	}
	codec.Int(c, &g.Class)
	c.Bytes(&g.Rules)
	if c.Reading() {
		g.Answers = make([]byte, len(c.Buf))
	}
	c.Array(g.Answers)
}

// Class names IDs that are alike, so that one rule in Memory holds for them all.
type Class uint8

// The classes after NewID are the agent's to give out, and hold for one Memory.Generation.
const (
	NoClass  Class = 0
	NewID    Class = 1
	MaxClass Class = 63
)

// Flags is the class as part of a rule's flags.
func (c Class) Flags() RuleFlags { return RuleFlags(c) << 2 }

// RuleFlags say how long a rule holds. In Memory, the upper six bits are its class.
type RuleFlags uint8

const (
	// Lasting is a rule that outlasts the ID's commands, and a change of Channel.Version.
	Lasting RuleFlags = 1 << iota
	// KeepsRules is a command that leaves the ID's other rules in force.
	KeepsRules
)

// Range is a condition on one byte of what the program writes, counted from its header's first.
type Range struct {
	At       uint16
	Min, Max uint8
}

// AppendRule says that a command will succeed if it meets every condition, so that it may be queued.
func AppendRule(to []byte, command uint8, flags RuleFlags, conditions ...Range) []byte {
	to = append(to, command, byte(flags))
	to = binary.LittleEndian.AppendUint16(to, uint16(len(conditions)))
	for _, r := range conditions {
		to = binary.LittleEndian.AppendUint16(to, r.At)
		to = append(to, r.Min, r.Max)
	}
	return to
}
