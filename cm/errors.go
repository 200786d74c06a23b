package cm

import "fmt"

// Code is the kind of a failure. Test for one with errors.Is.
type Code uint8

// The kinds of failure. A verb that fails has changed nothing.
const (
	ErrStaleHandle Code = iota + 1
	ErrState
	ErrRole
	ErrTransport
	ErrPrivateData
	ErrInvalid
	ErrNoPort
	ErrQPInUse
	ErrServiceInUse
	ErrLimit
	ErrDenied
	ErrNoPath
	ErrOverflow
	// ErrUnsupported is a verb that the kernel's CM cannot do, towards a peer that has no agent.
	ErrUnsupported
)

func (c Code) Error() string {
	names := [...]string{"no error", "no such endpoint", "wrong state", "wrong role", "wrong transport",
		"too much private data", "invalid argument", "no such port", "QP in use", "service in use",
		"limit reached", "denied by policy", "no path", "the consumer fell too far behind", "not supported"}
	if int(c) >= len(names) {
		return fmt.Sprintf("error %d", uint8(c))
	}
	return names[c]
}

// With adds the particulars.
func (c Code) With(format string, args ...any) error {
	return &Error{Code: c, Detail: fmt.Sprintf(format, args...)}
}

// Error is a Code with its particulars.
type Error struct {
	Code   Code
	Detail string
}

func (e *Error) Error() string { return e.Code.Error() + ": " + e.Detail }

func (e *Error) Unwrap() error { return e.Code }
