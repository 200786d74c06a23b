package nodeapi

import "fmt"

// Level is how much a finding matters.
type Level string

// The levels.
const (
	OK   Level = "ok"
	Warn Level = "warn"
	Fail Level = "FAIL"
)

// Finding is the result of one of doctor's checks.
type Finding struct {
	Level  Level  `json:"level"`
	Check  string `json:"check"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
}

// Findings is a report.
type Findings []Finding

// Add appends one. The format and its arguments make the detail.
func (f *Findings) Add(level Level, check, fix, format string, args ...any) {
	*f = append(*f, Finding{Level: level, Check: check, Detail: fmt.Sprintf(format, args...), Fix: fix})
}
