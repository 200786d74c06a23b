package kernelcm

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/netns"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, false)) }

// holder starts a process in ns that has a keeper's socket, and nothing else does.
func holder(t *testing.T, ns *netns.NS, keeper Keeper) *Process {
	var socket *net.UnixConn
	OK(t, ns.Do(func() (err error) {
		socket, err = net.ListenUnixgram("unixgram", &net.UnixAddr{Name: keeper.EventSocket()})
		return err
	}))
	defer socket.Close()
	cmd := exec.Command("sleep", "infinity")
	cmd.ExtraFiles = []*os.File{Must(socket.File())(t)}
	defer cmd.ExtraFiles[0].Close()
	return Start(t, ns, cmd)
}

// A pipe stands in for the kernel CM's file: its reader sees when the last copy is closed.
func TestKeeper(t *testing.T) {
	Need(t, "sleep")
	pod, other := Must(netns.New())(t), Must(netns.New())(t)
	defer pod.Close()
	defer other.Close()
	const keeper Keeper = 7
	client, stranger := holder(t, pod, keeper), holder(t, other, keeper)
	reader, writer, err := os.Pipe()
	OK(t, err)
	defer reader.Close()
	OK(t, pod.Do(func() error { return giveToKeeper(keeper, file(writer.Fd())) }))
	OK(t, writer.Close())

	// The process on record is another pod's by now, and has a socket of the same name.
	for _, text := range []string{"first", "second"} {
		OK(t, pod.Do(func() error {
			socket := borrowKeepers([]KeptFile{{Keeper: keeper, PID: int32(stranger.Cmd.Process.Pid)}})[keeper]
			defer unix.Close(int(socket))
			files, messages := socket.peek()
			if len(files) != 1 || messages != 1 {
				return fmt.Errorf("%d files in %d messages", len(files), messages)
			}
			defer files[0].close()
			return Err(unix.Write(int(files[0]), []byte(text)))
		}))
	}
	client.Kill()
	Equal(t, "what came through the kept file", string(Must(io.ReadAll(reader))(t)), "firstsecond")
}
