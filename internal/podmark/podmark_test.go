package podmark_test

import (
	"os"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/podmark"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, false)) }

func TestSetAndClearCanBeRepeated(t *testing.T) {
	Need(t)
	ns := Must(netns.New())(t)
	defer ns.Close()
	var marked []bool
	for _, change := range []func() error{podmark.Clear, podmark.Set, podmark.Set, podmark.Clear} {
		OK(t, ns.Do(func() error {
			err := change()
			marked = append(marked, podmark.IsSet())
			return err
		}))
	}
	Equal(t, "the mark after each change", marked, []bool{false, true, true, false})
}
