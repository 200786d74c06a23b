package view

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"
)

// screen is a terminal on which each view replaces the last.
type screen struct {
	out, keys *os.File
	// saved is the keyboard's state from before. It is nil if no key is read.
	saved *term.State
	quit  context.CancelFunc
}

// openScreen gives a context that the key q ends.
func openScreen(ctx context.Context, out, keys *os.File) (context.Context, *screen) {
	s := &screen{out: out, keys: keys}
	ctx, s.quit = context.WithCancel(ctx)
	s.saved, _ = term.MakeRaw(int(keys.Fd())) // input that is no terminal has no keys
	if s.saved != nil {
		go s.readKeys()
	}
	return ctx, s
}

// readKeys ends with the program, unless a key ends it.
func (s *screen) readKeys() {
	// A raw terminal makes no signal of Ctrl-C.
	const ctrlC, ctrlD = 3, 4
	defer s.quit()
	keys := bufio.NewReader(s.keys)
	for {
		key, err := keys.ReadByte()
		if err != nil || key == 'q' || key == 'Q' || key == ctrlC || key == ctrlD {
			return
		}
	}
}

func (s *screen) close() {
	s.quit()
	if s.saved != nil {
		_ = term.Restore(int(s.keys.Fd()), s.saved) // it fails only for a terminal that has gone
	}
}

// frame puts the clock over a view, and cuts that to fit. The last line stays, since it has the totals.
func (s *screen) frame(view []byte, interval time.Duration) []byte {
	const clearScreen = "\x1b[H\x1b[2J"
	way := "q"
	if s.saved == nil {
		way = "Ctrl-C"
	}
	lines := []string{fmt.Sprintf("%s  every %v  %s quits", Clock(time.Now()), interval, way)}
	lines = append(lines, strings.Split(strings.TrimSuffix(string(view), "\n"), "\n")...)
	_, height, err := term.GetSize(int(s.out.Fd()))
	if err == nil && height > 3 && len(lines) >= height {
		lines = slices.Delete(lines, height-2, len(lines)-1)
	}
	// A raw terminal does not return the cursor by itself.
	return []byte(clearScreen + strings.Join(lines, "\r\n") + "\r\n")
}
