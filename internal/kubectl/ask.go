package kubectl

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/util/exec"
)

// What one target may print. A pod that answers for itself is not trusted.
const maxAnswer, maxStderr = 64 << 20, 4 << 10

// boundedBuffer drops what is beyond its limit. The stream may write to it even after a timeout has ended the wait.
type boundedBuffer struct {
	limit int
	// onOverflow, if set, is called for each write that does not fit.
	onOverflow func()

	mu      sync.Mutex
	content bytes.Buffer
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	fits := min(len(p), b.limit-b.content.Len())
	b.content.Write(p[:fits])
	if fits < len(p) && b.onOverflow != nil {
		b.onOverflow()
	}
	return len(p), nil
}

func (b *boundedBuffer) bytes() []byte {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.content.Bytes()
}

// asker runs commands on many targets.
type asker struct {
	cluster *cluster
	// parallel bounds the commands under way, and timeout each of them.
	parallel int
	timeout  time.Duration
	// notes takes the progress, and whatever else is no part of the answer.
	notes io.Writer
}

// explainExit prefers the program's own words to its exit status.
func explainExit(err error, stderr []byte) error {
	said := strings.TrimSpace(strings.TrimPrefix(string(stderr), "rdma-cm-plugin: "))
	if _, exited := errors.AsType[exec.CodeExitError](err); !exited || said == "" {
		return err
	}
	if strings.HasPrefix(said, "unknown command") || strings.HasPrefix(said, "unknown flag") {
		first, _, _ := strings.Cut(said, "\n")
		return fmt.Errorf("its release is older than this plugin (%s); upgrade the chart", first)
	}
	return errors.New(said)
}

// run returns what the command has printed, also if it fails.
func (a *asker) run(ctx context.Context, t *target, args []string) (out, notes []byte, err error) {
	if t.unavailable != nil {
		return nil, nil, t.unavailable
	}
	ctx, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	deadline := time.Now().Add(a.timeout)
	tooSlow := fmt.Errorf("no answer in %v (--timeout)", a.timeout)
	ctx, cancel := context.WithDeadlineCause(ctx, deadline, tooSlow)
	defer cancel()
	stdout := boundedBuffer{limit: maxAnswer, onOverflow: func() { giveUp(fmt.Errorf("its answer is over %d MiB; ask about fewer pods", maxAnswer>>20)) }}
	stderr := boundedBuffer{limit: maxStderr}
	err = a.cluster.exec(ctx, t.container, t.command(args...), nil, &stdout, &stderr)
	switch {
	case ctx.Err() != nil:
		return nil, nil, context.Cause(ctx)
	case err != nil && time.Now().After(deadline):
		return nil, nil, tooSlow // a socket's deadline can come before the context's
	}
	return stdout.bytes(), stderr.bytes(), explainExit(err, stderr.bytes())
}

// reply is one target's.
type reply[T any] struct {
	target *target
	answer T
	// notes is what it has said beside that.
	notes []byte
	err   error
}

// question is a command, without the flags for the output and the target's pods.
type question[T any] struct {
	// what names it in the progress.
	what string
	args []string
	// enough, if set, sees each reply, one at a time, and can end the asking. The replies then lack some targets'.
	enough func(*reply[T]) bool
}

func askOne[T any](ctx context.Context, a *asker, t *target, args []string) reply[T] {
	out, notes, err := a.run(ctx, t, slices.Concat(args[:1], []string{"--output=json"}, t.filter, args[1:]))
	r := reply[T]{target: t, notes: notes}
	// doctor answers, and fails as well.
	unreadable := json.Unmarshal(out, &r.answer)
	switch {
	case unreadable == nil:
	case err != nil:
		r.err = err
	default:
		r.err = fmt.Errorf("its answer cannot be read: %w", unreadable)
	}
	return r
}

// ask returns the replies in the order of the targets.
func ask[T any](ctx context.Context, a *asker, targets []*target, q question[T]) []reply[T] {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	progress := startProgress(a.notes, q.what, len(targets))
	defer progress.end()
	replies := make([]reply[T], len(targets))
	var mu sync.Mutex
	var running errgroup.Group
	running.SetLimit(a.parallel)
	for i := 0; i < len(targets) && ctx.Err() == nil; i++ {
		running.Go(func() error {
			r := askOne[T](ctx, a, targets[i], q.args)
			mu.Lock()
			defer mu.Unlock()
			if ctx.Err() == nil {
				replies[i] = r
				progress.add(r.err != nil)
			}
			if ctx.Err() == nil && q.enough != nil && q.enough(&r) {
				stop()
			}
			return nil
		})
	}
	_ = running.Wait() // each reply has its own error
	return slices.DeleteFunc(replies, func(r reply[T]) bool { return r.target == nil })
}
