package rails

import (
	"errors"
	"io/fs"
	"os"
	"strconv"
	"strings"
)

// Setting is one of an interface's IPv4 sysctls.
type Setting string

const (
	arpIgnore   Setting = "arp_ignore"
	arpAnnounce Setting = "arp_announce"
	arpFilter   Setting = "arp_filter"
	acceptLocal Setting = "accept_local"
	rpFilter    Setting = "rp_filter"
)

// wantedValues has what a rail needs. It answers ARP only for its own addresses,
// asks only in their name, and hears from the pod's other rails over the wire.
var wantedValues = map[Setting]int{arpIgnore: 1, arpAnnounce: 2, acceptLocal: 1}

func (s Setting) path(name string) string { return "/proc/sys/net/ipv4/conf/" + name + "/" + string(s) }

func (s Setting) read(name string) int {
	text, _ := os.ReadFile(s.path(name))
	value, _ := strconv.Atoi(strings.TrimSpace(string(text)))
	return value
}

// effective is the larger of the interface's value and the namespace's, as Linux has it.
func (s Setting) effective(name string) int { return max(s.read(name), s.read("all")) }

func (s Setting) write(name string, value int) error {
	return os.WriteFile(s.path(name), []byte(strconv.Itoa(value)), 0)
}

// planSettings leaves out those that someone else has set.
func planSettings(name string) (settings []Setting) {
	for _, s := range []Setting{arpIgnore, arpAnnounce, acceptLocal} {
		if s.effective(name) == 0 {
			settings = append(settings, s)
		}
	}
	return settings
}

// applySettings keeps a value that a later plugin has set meanwhile.
func applySettings(name string, settings []Setting) error {
	for _, s := range settings {
		if s.read(name) != 0 {
			continue
		}
		if err := s.write(name, wantedValues[s]); err != nil {
			return err
		}
	}
	return nil
}

func undoSettings(name string, settings []Setting) error {
	for _, s := range settings {
		if s.read(name) != wantedValues[s] {
			continue
		}
		if err := s.write(name, 0); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
