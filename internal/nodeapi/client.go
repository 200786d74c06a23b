package nodeapi

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"os"
	"syscall"
	"time"
)

// ErrNoAgent means that nothing answers on the socket.
var ErrNoAgent = errors.New("no agent")

// Client is the path of an agent's socket.
type Client string

// open makes one request on a connection of its own. The CNI plugin lives for
// milliseconds, and an http.Transport's goroutines would be a good part of that.
func (c Client) open(ctx context.Context, method, route string, query url.Values, body []byte) (*json.Decoder, func(), error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", string(c))
	if errors.Is(err, fs.ErrPermission) {
		return nil, nil, fmt.Errorf("%w: the node socket is root's", err)
	} else if err != nil {
		return nil, nil, fmt.Errorf("%w answers on %s: start the agent, or name its socket", ErrNoAgent, c)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	waiting, answered := context.WithCancel(ctx)
	defer answered()
	watchdog := time.AfterFunc(checkInterval, func() { c.checkWhile(waiting, cancel) })
	defer watchdog.Stop()
	done := func() {
		cancel(nil)
		_ = conn.Close()
	}
	var resp *http.Response
	req, err := http.NewRequestWithContext(ctx, method, "http://agent/v1/"+route+"?"+query.Encode(), bytes.NewReader(body))
	if err == nil {
		err = req.Write(conn)
	}
	if err == nil {
		resp, err = http.ReadResponse(bufio.NewReaderSize(conn, 32<<10), req) //nolint:bodyclose // closing conn ends it
	}
	if err != nil {
		defer done()
		return nil, nil, fmt.Errorf("%w finished the request on %s: %w", ErrNoAgent, c, cmp.Or(context.Cause(ctx), err))
	}
	d := json.NewDecoder(resp.Body)
	if resp.StatusCode/100 != 2 {
		defer done()
		failure := &Error{Message: resp.Status, Status: resp.StatusCode}
		_ = d.Decode(failure)
		return nil, nil, failure
	}
	return d, done, nil
}

// Some requests take long, so none has a fixed timeout. While one waits, the agent is asked
// something trivial on the side, and one that does not answer that is given up: after 3 s.
const checkInterval, checkTimeout = 500 * time.Millisecond, 2500 * time.Millisecond

var errFrozen = errors.New("it has said nothing for 3 s, so it is stopped or starved of processor time")

func (c Client) checkWhile(waiting context.Context, giveUp context.CancelCauseFunc) {
	for waiting.Err() == nil {
		if c.isFrozen() && waiting.Err() == nil {
			giveUp(errFrozen)
		}
		select {
		case <-waiting.Done():
		case <-time.After(checkInterval):
		}
	}
}

// isFrozen takes any answer for a sign of life. If the agent has exited, the request finds out for itself.
func (c Client) isFrozen() bool {
	conn, err := net.Dial("unix", string(c))
	if err != nil {
		return errors.Is(err, syscall.EAGAIN) // its backlog is full
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(checkTimeout))
	_, _ = io.WriteString(conn, "GET /healthz HTTP/1.0\r\n\r\n") // the read says how it went
	_, err = conn.Read(make([]byte, 1))
	return errors.Is(err, os.ErrDeadlineExceeded)
}

// Call makes a request and decodes its one answer.
func Call[T any](ctx context.Context, c Client, method, route string, query url.Values, body []byte) (answer T, err error) {
	d, done, err := c.open(ctx, method, route, query, body)
	if err != nil {
		return answer, err
	}
	defer done()
	err = d.Decode(&answer)
	return answer, err
}

// Get is Call without a body.
func Get[T any](ctx context.Context, c Client, route string, query url.Values) (T, error) {
	return Call[T](ctx, c, http.MethodGet, route, query, nil)
}

// Put is Call with a value to send.
func Put[Answer, Value any](ctx context.Context, c Client, route string, value Value) (answer Answer, err error) {
	body, err := json.Marshal(value)
	if err != nil {
		return answer, err
	}
	return Call[Answer](ctx, c, http.MethodPut, route, nil, body)
}

// Each streams the elements of a route's array. started, if set, is called once
// the agent has accepted the request.
func Each[T any](ctx context.Context, c Client, route string, query url.Values, started func(), visit func(*T) error) error {
	d, done, err := c.open(ctx, http.MethodGet, route, query, nil)
	if err != nil {
		return err
	}
	defer done()
	_, err = d.Token()
	if err == nil && started != nil {
		started()
	}
	for err == nil && d.More() {
		var element T
		err = d.Decode(&element)
		if err == nil {
			err = visit(&element)
		}
	}
	if err == nil {
		_, err = d.Token()
	}
	return cmp.Or(ctx.Err(), err)
}
