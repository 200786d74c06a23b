package release

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	commandInHelp = regexp.MustCompile(`(?m)^  ([a-z][a-z-]*) +[A-Z]`)
	// The groups are the short name, the long one, and the name of its value.
	flagInHelp = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[a-z-]+)( \S+)?  `)
)

func (f facts) addCommand(t *testing.T, binary string, words ...string) {
	help := string(Must(exec.Command(binary, append(words, "--help")...).Output())(t))
	command := strings.Join(append([]string{"rdma-cm-plugin"}, words...), " ")
	f.add("%s is a command", command)
	for _, flag := range flagInHelp.FindAllStringSubmatch(help, -1) {
		short, long, takesValue := flag[1], flag[2], flag[3] != ""
		f.add("%s has %s; with a value: %t", command, long, takesValue)
		if short != "" {
			f.add("%s has %s for %s", command, short, long)
		}
	}
	_, listing, _ := strings.Cut(help, "Usage:")
	for _, sub := range commandInHelp.FindAllStringSubmatch(listing, -1) {
		if sub[1] != "help" && sub[1] != "completion" && sub[1] != "rdma-cm-plugin" {
			f.addCommand(t, binary, append(slices.Clone(words), sub[1])...)
		}
	}
}

func TestCommandsAndFlags(t *testing.T) {
	today := facts{}
	today.addCommand(t, Binary())
	EachRelease(t, func(t *testing.T, r Release) {
		released := facts{}
		released.addCommand(t, r.Binary())
		kept(t, released, today, "rdma-cm-plugin agent has --window; with a value: true", "rdma-cm-plugin conns has -o for --output")
	})
}

// readsKey has a plugin show that it reads a key, by naming it as it refuses a value that no key takes.
// The key is a path in the config, or CNI_ARGS.NAME.
func readsKey(t *testing.T, binary string, path ...string) bool {
	cmd := exec.Command(binary)
	cmd.Env = []string{"CNI_COMMAND=ADD", "CNI_CONTAINERID=a", "CNI_NETNS=/absent", "CNI_IFNAME=net1", "CNI_PATH=/absent"}
	keys := fmt.Sprintf(`%q: [[]]`, path[len(path)-1])
	if path[0] == "CNI_ARGS" {
		cmd.Env = append(cmd.Env, "CNI_ARGS="+path[1]+"=?")
		keys = `"unread": 0`
	} else {
		for _, parent := range slices.Backward(path[:len(path)-1]) {
			keys = fmt.Sprintf(`%q: {%s}`, parent, keys)
		}
	}
	// The paths keep it from this machine's own agent. A key that comes twice has its last value.
	cmd.Stdin = strings.NewReader(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "n", "type": "rdma-cm-plugin",
		"stateDir": "%s/state", "agentSocket": "%[1]s/agent.sock", %s}`, t.TempDir(), keys))
	out, err := cmd.Output()
	Fails(t, err)
	return regexp.MustCompile(`[" .]` + regexp.QuoteMeta(path[len(path)-1]) + `: `).Match(out)
}

// The candidates are all the quoted words in the release's plugin.
func TestCNIKeys(t *testing.T) {
	EachRelease(t, func(t *testing.T, r Release) {
		words := map[string]bool{}
		for _, file := range Must(filepath.Glob(r.Source(t) + "/plugin/cni/*.go"))(t) {
			for _, word := range regexp.MustCompile(`"([\w.]+)"`).FindAllStringSubmatch(read(t, "/", file), -1) {
				words[word[1]] = true
			}
		}
		released, today := facts{}, facts{}
		for word := range words {
			for _, path := range [][]string{{word}, {"runtimeConfig", word}, {"args", "cni", word}, {"CNI_ARGS", word}} {
				if !readsKey(t, r.Binary(), path...) {
					continue
				}
				fact := "the plugin reads " + strings.Join(path, ".")
				released[fact] = true
				today[fact] = readsKey(t, Bin("rdma-cm-plugin-cni"), path...)
			}
		}
		kept(t, released, today, "the plugin reads pkey", "the plugin reads runtimeConfig.deviceID", "the plugin reads args.cni.rdmaDeviceName", "the plugin reads CNI_ARGS.mac")
	})
}

// chart has a chart's values and its schema's choices as facts, and the schema's bounds by their paths.
type chart struct {
	facts
	minimum, maximum map[string]float64
}

func readChart(t *testing.T, dir string) chart {
	c := chart{facts{}, map[string]float64{}, map[string]float64{}}
	values := Must(yaml.YAMLToJSON([]byte(read(t, dir, "deploy/helm/values.yaml"))))(t)
	c.addShape(t, "values.yaml", string(values))
	eachLeaf("", decode(t, read(t, dir, "deploy/helm/values.schema.json")), func(path string, leaf any) {
		path = strings.NewReplacer(".properties", "", ".allOf[]", "").Replace(path)
		switch keyword := filepath.Ext(path); keyword {
		case ".minimum":
			c.minimum[path] = leaf.(float64)
		case ".maximum":
			c.maximum[path] = leaf.(float64)
		case ".type", ".type[]", ".enum[]", ".const", ".$ref":
			c.add("the schema lets %s be %v", strings.TrimSuffix(path, keyword), leaf)
		}
	})
	return c
}

// test/kubernetes also has Helm upgrade each release's chart.
func TestHelmValues(t *testing.T) {
	today := readChart(t, Root())
	EachRelease(t, func(t *testing.T, r Release) {
		released := readChart(t, r.Source(t))
		kept(t, released.facts, today.facts, "values.yaml has .paths.cniBin, a string", "the schema lets .image.pullPolicy be Never")
		for path, was := range released.minimum {
			if now, bounded := today.minimum[path]; bounded && now > was {
				t.Errorf("%s has risen from %v to %v", path, was, now)
			}
		}
		for path, was := range released.maximum {
			if now, bounded := today.maximum[path]; bounded && now < was {
				t.Errorf("%s has fallen from %v to %v", path, was, now)
			}
		}
	})
}
