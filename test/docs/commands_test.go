package docs

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/kubectl"
	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

func TestMain(m *testing.M) { os.Exit(Main(m, true)) }

var inlineCode = regexp.MustCompile("`([^`\n]+)`")

func readPage(t *testing.T, name string) string {
	return string(Must(os.ReadFile(filepath.Join(Root(), name)))(t))
}

func codeIn(text string) (spans []string) {
	for _, match := range inlineCode.FindAllStringSubmatch(text, -1) {
		spans = append(spans, match[1])
	}
	return spans
}

// allCode has every span of code in the manual, and every line of its blocks.
func allCode(t *testing.T) (lines []string) {
	for _, pattern := range []string{"/*.md", "/docs/*.md"} {
		for _, page := range Must(filepath.Glob(Root() + pattern))(t) {
			lines = append(lines, codeIn(prose(t, page))...)
			for _, block := range fencedCode.FindAllString(string(Must(os.ReadFile(page))(t)), -1) {
				lines = append(lines, strings.Split(block, "\n")...)
			}
		}
	}
	return lines
}

// shown has the arguments of each command line in the manual whose start matches.
func shown(t *testing.T, start string) (commands []string) {
	line := regexp.MustCompile(start + ` ([a-z][^#&)]*)`)
	for _, code := range allCode(t) {
		if match := line.FindStringSubmatch(strings.TrimSpace(code)); match != nil {
			commands = append(commands, strings.TrimSpace(match[1]))
		}
	}
	return slices.Compact(slices.Sorted(slices.Values(commands)))
}

// firstColumn has the code in the first column of a page's table.
func firstColumn(t *testing.T, page, header string) (spans []string) {
	_, table, _ := strings.Cut(readPage(t, page), header)
	table, _, _ = strings.Cut(table, "\n\n")
	for row := range strings.Lines(table) {
		cell, _, _ := strings.Cut(row, " | ")
		spans = append(spans, codeIn(cell)...)
	}
	return spans
}

// forHelp has a command parse its flags, optional ones too, and then print its usage instead of running.
func forHelp(command string) []string {
	command, _, _ = strings.Cut(command, " -- ")
	return append(strings.Fields(strings.NewReplacer("[", "", "]", "").Replace(command)), "--help")
}

func hasAtLeast(t *testing.T, count int, found []string) {
	t.Helper()
	if len(found) < count {
		t.Fatalf("only these were found in the manual: %q", found)
	}
}

// test/system runs each command. This test keeps the manual's spelling of them true.
func TestCommandsOfTheProgram(t *testing.T) {
	Need(t)
	commands := slices.Concat(shown(t, `(?:^|^\$ |/opt/rdma-cm-plugin/)rdma-cm-plugin`), firstColumn(t, "docs/inspection.md", "| command | shows |"))
	hasAtLeast(t, 25, commands)
	for _, command := range commands {
		args := forHelp(command)
		usage, err := exec.Command(Binary(), args...).CombinedOutput()
		if err != nil {
			t.Errorf("%s: %s", command, usage)
			continue
		}
		Contains(t, string(usage), "rdma-cm-plugin "+args[0])
	}
}

func TestCommandsOfKubectl(t *testing.T) {
	commands := shown(t, "^kubectl rdma")
	hasAtLeast(t, 10, commands)
	for _, command := range commands {
		var usage bytes.Buffer
		root, args := kubectl.NewCommand("devel"), forHelp(command)
		root.SetArgs(args)
		root.SetOut(&usage)
		if err := root.Execute(); err != nil {
			t.Errorf("%s: %v", command, err)
			continue
		}
		Contains(t, usage.String(), "kubectl rdma "+args[0])
	}
}

func TestMakeTargets(t *testing.T) {
	commands := shown(t, "^make")
	hasAtLeast(t, 10, commands)
	for _, command := range commands {
		Contains(t, readPage(t, "Makefile"), "\n"+strings.Fields(command)[0]+":")
	}
}

func TestPolicyExample(t *testing.T) {
	Need(t)
	_, example, _ := strings.Cut(readPage(t, "docs/policy.md"), "```yaml\n")
	example, _, _ = strings.Cut(example, "```")
	dir := TempDir(t)
	OK(t, os.WriteFile(dir+"/policy.yaml", []byte(example), 0o600))
	var printed []byte
	for _, args := range shown(t, "^rdma-cm-plugin") {
		if strings.HasPrefix(args, "policy check policy.yaml") {
			check := exec.Command(Binary(), strings.Fields(args)...)
			check.Dir = dir
			printed = append(printed, Must(check.Output())(t)...)
		}
	}
	Contains(t, string(printed), "valid", "rule 1")
}

func TestRoutes(t *testing.T) {
	n := Node(t, Cluster(t), "node", "--pprof")
	Must(n.AddPod("pod", "", "192.0.2.1/24"))(t)
	// The first never ends, and the others need a kubelet. test/system and internal/kube ask for those.
	elsewhere := []string{"/v1/capture", "/v1/devices?namespace=&pod=&resource=", "/v1/findings", "/v1/claims", "/v1/offers"}
	var asked []string
	for _, route := range firstColumn(t, "docs/node-api.md", "| route | pod | answer |") {
		path := strings.TrimPrefix(route, "GET ")
		hasPlaceholder := path != strings.ToLower(path)
		if !hasPlaceholder && !slices.Contains(elsewhere, path) {
			status, _, _ := strings.Cut(HTTPGet(t, n, path), "\r\n")
			Equal(t, "the status of "+path, status, "HTTP/1.0 200 OK")
			asked = append(asked, path)
		}
	}
	hasAtLeast(t, 15, asked)
}

// Source files are named from the root, or from the agent's packages.
func TestSourceFilesExist(t *testing.T) {
	sourceFile := regexp.MustCompile(`^[\w/]+/[\w-]+\.(go|c|sh)$`)
	files := slices.DeleteFunc(allCode(t), func(code string) bool { return !sourceFile.MatchString(code) })
	hasAtLeast(t, 15, files)
	for _, file := range files {
		if _, err := os.Stat(filepath.Join(Root(), file)); err != nil {
			OK(t, Err(os.Stat(filepath.Join(Root(), "cmservice/internal", file))))
		}
	}
}
