package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/cm"
)

func Example() {
	ctx := context.Background()
	l, err := client.Listen(ctx, ":4420")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	go func() {
		request, err := l.Next(ctx)
		if err == nil {
			_, _ = request.Accept(ctx, nil, []byte("welcome"))
		}
	}()

	conn, err := client.Dial(ctx, "192.0.2.1:4420") // the pod's own address
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	fmt.Printf("%v says %s\n", conn.RemoteAddr(), conn.PrivateData()[:7])

	_, err = client.Dial(ctx, "192.0.2.1:4421")
	if rejected, ok := errors.AsType[*client.RejectError](err); ok {
		fmt.Println(rejected.Reason)
	}
	// Output:
	// 192.0.2.1:4420 says welcome
	// invalid service ID
}

// One queue serves any number of endpoints: here a SIDR registration and a query for it.
func ExampleQueue() {
	ctx := context.Background()
	c, err := client.Open(client.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	queue := c.NewQueue()
	service, _ := queue.Create(ctx, cm.Options{})
	asker, _ := queue.Create(ctx, cm.Options{})
	route, _ := c.Resolve(ctx, netip.Addr{}, netip.MustParseAddr("192.0.2.1"))
	_ = service.Listen(ctx, cm.Listening{ServiceID: 7, Datagram: true, Notify: true})
	_ = asker.Query(ctx, cm.Query{ServiceID: 7, Path: route.Defaults.Path})

	for ev, err := queue.Wait(ctx); err == nil; ev, err = queue.Wait(ctx) {
		if ev.Kind == cm.EventSIDRReply {
			fmt.Println(ev.Kind, ev.Resolution().QPN)
			break
		}
		_ = ev.Endpoint.Respond(ctx, cm.Resolution{QPN: 42, QKey: 1})
		ev.Endpoint.Destroy()
	}
	// Output: SIDR reply 42
}
