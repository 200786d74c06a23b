package worker

import (
	"errors"
	"fmt"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/borrow"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/internal/pod"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podproto"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podqueue"
)

// recoverQueues takes back what the pod's processes had shared with the last agent.
func (w *Worker) recoverQueues() {
	missing := w.core.MissingQueues()
	if len(missing) == 0 {
		return
	}
	var found map[podproto.Token]queueFiles
	err := w.ns.Do(func() error {
		found = w.findQueues(missing)
		return nil
	})
	if err != nil {
		w.log.Warn("cannot look for the queues of the pod's programs", zap.Error(err))
	}
	for token, files := range found {
		if shared := w.sockets.share(files.sender, files.memory, true); shared != nil {
			shared.EventsLost = files.hasNewSender
			w.step(pod.Recovered{Queue: token, Shared: shared})
		}
	}
}

// queueFiles are our descriptors of one queue.
type queueFiles struct {
	sender, memory int
	hasNewSender   bool
}

// findQueues runs inside the pod.
func (w *Worker) findQueues(missing map[podproto.Token]podqueue.Missing) map[podproto.Token]queueFiles {
	var wanted []borrow.Wanted
	for token, queue := range missing {
		wanted = append(wanted, borrow.Wanted{Token: token, PID: queue.PID})
	}
	senders, all := borrow.Sockets(wanted), map[podproto.Token]queueFiles{}
	for token, sender := range senders {
		all[token] = queueFiles{sender: sender.Socket, memory: sender.Memory(token)}
	}
	// A program that has closed the library's descriptors still has its channels, and the memory mapped.
	wanted = nil
	for token, queue := range missing {
		if _, found := senders[token]; !found {
			for _, channel := range queue.Channels {
				wanted = append(wanted, borrow.Wanted{Token: channel, PID: queue.PID})
			}
		}
	}
	eventSockets := borrow.Sockets(wanted)
	for token, queue := range missing {
		files, err := replaceSender(token, queue.Channels, eventSockets)
		if err == nil {
			all[token] = files
		} else if !errors.Is(err, errNoEventSocket) {
			w.log.Error("a program hears of no event until its next call", zap.Int32("pid", queue.PID), zap.Error(err))
		}
	}
	for _, s := range eventSockets {
		_ = unix.Close(s.Socket)
	}
	return all
}

var errNoEventSocket = errors.New("none of the queue's event sockets was found")

// replaceSender makes a queue a new sender, and has its event sockets hear that one. Doing so empties them.
func replaceSender(queue podproto.Token, channels []podproto.Token, found map[podproto.Token]borrow.Found) (queueFiles, error) {
	var sockets []borrow.Found
	for _, channel := range channels {
		if s, ok := found[channel]; ok {
			sockets = append(sockets, s)
		}
	}
	if len(sockets) == 0 {
		return queueFiles{}, errNoEventSocket
	}
	memory := sockets[0].Memory(queue)
	if memory < 0 {
		return queueFiles{}, errors.New("it has closed the library's descriptors, and its memory cannot be opened")
	}
	name := &unix.SockaddrUnix{Name: queue.EventSocket()}
	sender, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|socketFlags, 0)
	if err == nil {
		err = unix.Bind(sender, name)
	}
	if err != nil {
		_, _ = unix.Close(sender), unix.Close(memory)
		return queueFiles{}, fmt.Errorf("making it a new sender: %w", err)
	}
	for _, s := range sockets {
		_ = unix.Connect(s.Socket, name) // both are datagram sockets of this namespace
		fillSender(s.Socket)
	}
	return queueFiles{sender: sender, memory: memory, hasNewSender: true}, nil
}

// fillSender keeps an event socket from polling as writable, as the library does. A pod can set its own limit for that.
func fillSender(eventSocket int) {
	const most = 1024
	for range most {
		if unix.Send(eventSocket, nil, unix.MSG_DONTWAIT) != nil {
			return
		}
	}
}
