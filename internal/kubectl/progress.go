package kubectl

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/term"
)

// progress says how far the asking has come: on a terminal in one line that changes, and
// elsewhere in a line now and then. What is over quickly prints nothing.
type progress struct {
	done, failed atomic.Int32
	stop         chan struct{}
	printing     sync.WaitGroup
}

func startProgress(out io.Writer, what string, total int) *progress {
	const clearLine = "\r\x1b[K"
	p := &progress{stop: make(chan struct{})}
	interval, before, after := time.Second, "", "\n"
	if file, ok := out.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		interval, before, after = time.Second/4, clearLine, ""
	}
	p.printing.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				fmt.Fprintf(out, "%sasking for %s: %d of %d done, %d failed%s", before, what, p.done.Load(), total, p.failed.Load(), after)
			case <-p.stop:
				fmt.Fprint(out, before)
				return
			}
		}
	})
	return p
}

func (p *progress) add(failed bool) {
	p.done.Add(1)
	if failed {
		p.failed.Add(1)
	}
}

func (p *progress) end() {
	close(p.stop)
	p.printing.Wait()
}
