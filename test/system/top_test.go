package system

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"testing"

	"golang.org/x/sys/unix"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

// openTerminal gives the end at which a person sits, and the one that a program gets.
func openTerminal(t *testing.T) (person, program *os.File) {
	person = Must(os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0))(t)
	OK(t, unix.IoctlSetPointerInt(int(person.Fd()), unix.TIOCSPTLCK, 0))
	number := Must(unix.IoctlGetInt(int(person.Fd()), unix.TIOCGPTN))(t)
	program = Must(os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0))(t)
	t.Cleanup(func() { OK(t, errors.Join(person.Close(), program.Close())) })
	return person, program
}

func TestTopOnATerminal(t *testing.T) {
	t.Parallel()
	n := Node(t, Cluster(t), "node")
	for i := range 6 {
		Must(n.AddPod(fmt.Sprint("pod-", i), "", fmt.Sprintf("192.0.2.%d/24", 1+i)))(t)
	}
	person, program := openTerminal(t)
	OK(t, unix.IoctlSetWinsize(int(person.Fd()), unix.TIOCSWINSZ, &unix.Winsize{Row: 6, Col: 100}))
	modes := func() unix.Termios { return *Must(unix.IoctlGetTermios(int(program.Fd()), unix.TCGETS))(t) }
	before := modes()
	top := exec.CommandContext(Context(t), Binary(), "top", "--interval", "500ms", "--socket", string(n.Agent))
	top.Stdin, top.Stdout = program, program
	OK(t, top.Start())

	screen := bufio.NewReader(person)
	var lines []string
	for range 5 {
		lines = append(lines, Must(screen.ReadString('\n'))(t))
	}
	Equal(t, "whether it begins with the time", regexp.MustCompile(`\d\d:\d\d:\d\d  every 500ms  q quits\r\n$`).MatchString(lines[0]), true)
	Contains(t, lines[4], "(total)")
	Must(person.WriteString("q"))(t)
	OK(t, top.Wait())
	Equal(t, "the terminal's modes", modes(), before)
}
