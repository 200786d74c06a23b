// Package qos maps RoCE traffic classes to service levels, as Linux does.
package qos

// Classes is how one interface marks RoCE traffic. Its zero value is an
// interface that nobody has configured.
type Classes struct {
	// Default is the traffic class of a program that sets none.
	Default uint8
	// Levels has the service level for each group of classes. Linux gives a class
	// its priority by two of its bits, the old "low delay" and "throughput".
	Levels [4]uint8
}

const groupShift = 3

// FirstClassOf gives a traffic class of a group.
func FirstClassOf(group int) uint8 { return uint8(group) << groupShift }

// Level is the service level of a traffic class.
func (c Classes) Level(class uint8) uint8 { return c.Levels[int(class>>groupShift)%len(c.Levels)] }
