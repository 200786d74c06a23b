// Command rdma-cm-plugin-cni is the CNI plugin alone. A runtime starts it twice
// for every attachment, and without the agent's libraries it starts much sooner.
package main

import (
	"os"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/cmservice/standin"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/plugin/cni"
)

// version is set at link time.
var version = "devel"

func main() { os.Exit(cni.Main("rdma-cm-plugin "+version, standin.Disconnect)) }
