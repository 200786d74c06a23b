package dat_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"
	"time"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/client/dat"
)

func Example() {
	ctx := context.Background()
	c, err := client.Open(client.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	adapter := dat.Open(c)
	defer adapter.Close()

	server, caller := adapter.NewDispatcher(8), adapter.NewDispatcher(8)
	_, _ = adapter.NewPublicServicePoint(ctx, 4420, server, &dat.EndpointConfig{Connection: server})
	endpoint, _ := adapter.NewEndpoint(dat.EndpointConfig{Connection: caller})
	_ = endpoint.Connect(ctx, netip.MustParseAddr("192.0.2.1"), 4420, time.Minute, []byte("hello")) // the pod's own address

	ev, _ := server.Wait(ctx)
	fmt.Printf("%s: %s\n", ev.Kind, ev.Request.PrivateData[:5])
	_ = ev.Request.Accept(ctx, nil, nil)
	ev, _ = caller.Wait(ctx)
	fmt.Println(ev.Kind, "-", endpoint.State())
	// Output:
	// connection request: hello
	// established - connected
}
