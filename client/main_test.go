package client_test

import (
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(harness.InPod(m)) }

func TestExamplesRunInAPod(t *testing.T) { harness.CheckInPod(t) }
