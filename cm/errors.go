package cm

import "fmt"

// Code is the kind of a failure. Test for one with errors.Is.
type Code uint8

// The kinds of failure. A verb that fails has changed nothing.
const (
	// ErrStaleHandle is an endpoint that has been destroyed, or never was.
	ErrStaleHandle Code = iota + 1
	// ErrState is a verb that the endpoint's state does not allow.
	ErrState
	// ErrRole is a verb that only the other side of a connection may use.
	ErrRole
	// ErrTransport is a kind of QP that cannot be connected.
	ErrTransport
	// ErrPrivateData is more private data than the message holds.
	ErrPrivateData
	// ErrInvalid is any other parameter that is out of range.
	ErrInvalid
	// ErrNoPort is a local address or a partition that the pod does not have.
	ErrNoPort
	// ErrQPInUse is a QP that has a connection, or is in time-wait.
	ErrQPInUse
	// ErrServiceInUse is a service that has a listener for the same requests.
	ErrServiceInUse
	// ErrLimit is a quota or a backlog that is full.
	ErrLimit
	// ErrDenied is a connection that the policy does not allow.
	ErrDenied
	// ErrNoPath is a destination that has no route, or does not resolve.
	ErrNoPath
	// ErrOverflow has closed a session that left too many events unread.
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
	// Code is what errors.Is matches.
	Code Code
	// Detail is for people, and may change between releases.
	Detail string
}

func (e *Error) Error() string { return e.Code.Error() + ": " + e.Detail }

func (e *Error) Unwrap() error { return e.Code }
