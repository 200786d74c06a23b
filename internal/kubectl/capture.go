package kubectl

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/spf13/cobra"
)

// lazyFile is made with the first write, so that a mistake costs no earlier capture.
type lazyFile struct {
	path string
	// onOpen is called once the file is there, and onFailure for each write that fails.
	onOpen, onFailure func()

	mu   sync.Mutex
	file *os.File
	err  error
}

func (f *lazyFile) Write(p []byte) (n int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.file == nil && f.err == nil {
		f.file = os.Stdout
		if f.path != "-" {
			f.file, f.err = os.Create(f.path)
		}
		if f.err == nil {
			f.onOpen()
		}
	}
	if f.err == nil {
		n, f.err = f.file.Write(p)
	}
	if f.err != nil {
		f.onFailure()
	}
	return n, f.err
}

// close returns the first failure.
func (f *lazyFile) close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.file == nil {
		return f.err
	}
	return cmp.Or(f.err, f.file.Close())
}

func (o *options) captureCommand() *cobra.Command {
	var path string
	var limit int
	run := func(ctx context.Context, s *session, _ []string) error {
		if len(s.plan.targets) != 1 || len(s.plan.targets[0].only) != 1 {
			return errors.New("a capture is of one pod: name it, or give a selector that matches only one")
		}
		return s.capture(ctx, s.plan.targets[0], path, limit)
	}
	cmd := o.build(command{use: "capture POD -w FILE", short: "Save one pod's CM messages for Wireshark, until Ctrl-C", run: run})
	cmd.Flags().StringVarP(&path, "write", "w", "", "the pcapng `file`, or - for standard output")
	cmd.Flags().IntVarP(&limit, "count", "c", 0, "stop after this many messages")
	_ = cmd.MarkFlagRequired("write")
	return cmd
}

// capture ends the remote command by closing its input. Hanging up would leave it running.
func (s *session) capture(interrupted context.Context, t *target, path string, limit int) error {
	// stopTimeout is how long the command has to send the last messages.
	const stopTimeout = 3 * time.Second
	if t.unavailable != nil {
		return fmt.Errorf("node %s: %w", t.node, t.unavailable)
	}
	ctx, hangUp := context.WithCancelCause(context.WithoutCancel(interrupted))
	defer hangUp(nil)
	stdin, input := io.Pipe()
	defer input.Close()
	stop := func() {
		_ = input.Close() // a pipe's always succeeds
		time.AfterFunc(stopTimeout, func() { hangUp(nil) })
	}
	defer context.AfterFunc(interrupted, stop)()
	waiting := time.AfterFunc(s.timeout, func() { hangUp(fmt.Errorf("node %s: no answer in %v (--timeout)", t.node, s.timeout)) })
	defer waiting.Stop()
	out := &lazyFile{path: path, onFailure: stop, onOpen: func() {
		waiting.Stop()
		s.note("capturing; Ctrl-C ends it")
	}}
	said := boundedBuffer{limit: maxStderr}
	args := append([]string{"capture", "--write=-", "--until-eof", "--count=" + strconv.Itoa(limit)}, t.filter...)
	err := s.cluster.exec(ctx, t.container, t.command(args...), stdin, out, &said)
	if failure := out.close(); failure != nil {
		return failure
	}
	if err != nil && interrupted.Err() == nil {
		return cmp.Or(context.Cause(ctx), explainExit(err, said.bytes()))
	}
	// The command's last line counts the messages.
	lines := strings.Split(strings.TrimSpace(string(said.bytes())), "\n")
	s.note("%s", lines[len(lines)-1])
	return nil
}
