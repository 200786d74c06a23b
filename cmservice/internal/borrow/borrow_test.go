package borrow

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

func FuzzSocketLinks(f *testing.F) {
	f.Add("@rdma-cm/0123456789abcdef", []byte("Num RefCount Protocol Flags Type St Inode Path\n"))
	f.Fuzz(func(t *testing.T, name string, before []byte) {
		links := socketLinks(fmt.Appendf(nil, "%s\n0: 2 0 0 0002 01 42 %s\n", before, name))
		if words := strings.Fields(name); len(words) == 1 && words[0] == name && !slices.Contains(links[name], "socket:[42]") {
			t.Errorf("the socket is not among %q", links)
		}
	})
}
