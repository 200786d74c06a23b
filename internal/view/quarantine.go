package view

import (
	"fmt"
	"io"
	"strings"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/nodeapi"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/text"
)

// The help of both command lines.
const (
	QuarantineHelp = "Cut a pod off: stop its QPs, allow no new ones, and take its VFs' links down"
	ReleaseHelp    = "end the quarantine"
)

// PrintQuarantine says what has been done.
func PrintQuarantine(out io.Writer, q *nodeapi.Quarantine) error {
	lines := []string{fmt.Sprintf("%v is in quarantine, and its QPs have stopped", q.Identity)}
	if !q.Quarantined {
		lines = []string{fmt.Sprintf("%v is not in quarantine any more; its programs must make their connections anew", q.Identity)}
	}
	for _, link := range q.Links {
		if link.Down {
			lines = append(lines, link.Interface+": the link is down")
		} else {
			lines = append(lines, fmt.Sprintf("%s: the link stays up, and still carries TCP and UDP, since %s", link.Interface, link.Note))
		}
	}
	for i := range lines {
		lines[i] = text.Safe(lines[i])
	}
	_, err := fmt.Fprintln(out, strings.Join(lines, "\n"))
	return err
}
