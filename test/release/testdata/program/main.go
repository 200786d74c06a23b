// Command program is built against a release's own Go client. It dials its
// argument, and for each line of input disconnects and dials again.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"os"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/client"
)

func main() {
	ctx, input := context.Background(), bufio.NewScanner(os.Stdin)
	session, err := client.Open(client.Config{})
	if err != nil {
		log.Fatal(err)
	}
	dialer := client.Dialer{Client: session}
	for count := 1; ; count++ {
		conn, err := dialer.Dial(ctx, os.Args[1])
		if err != nil {
			log.Fatal(err)
		}
		fmt.Printf("connection %d is established\n", count)
		more := input.Scan()
		if err := conn.Err(); err != nil {
			log.Fatal("the connection was lost: ", err)
		}
		if err := conn.Disconnect(ctx); err != nil {
			log.Fatal(err)
		}
		if !more {
			return
		}
	}
}
