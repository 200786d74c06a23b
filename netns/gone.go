package netns

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// FindTrace is for a namespace that is no longer at its path. It says why the namespace may
// exist all the same, or is empty if nothing that this process can see suggests so.
func FindTrace(id ID, path string) string {
	folder := filepath.Dir(path)
	_, err := os.Stat(folder)
	// A folder under /proc goes with its process.
	if err != nil && !strings.HasPrefix(path, "/proc/") {
		return fmt.Sprintf("the folder %s is missing here", folder)
	}
	name := fmt.Sprintf("net:[%d]", id)
	processes, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	searchedMounts := map[string]bool{}
	// What cannot be read belongs to a process that has exited, or that is hidden from us.
	for _, process := range processes {
		network, _ := os.Readlink(process + "/ns/net")
		if network == name {
			return fmt.Sprintf("process %s is in it", filepath.Base(process))
		}
		mountNamespace, _ := os.Readlink(process + "/ns/mnt")
		if searchedMounts[mountNamespace] {
			continue
		}
		searchedMounts[mountNamespace] = true
		mounts, _ := os.ReadFile(process + "/mountinfo")
		if bytes.Contains(mounts, []byte(" "+name+" ")) {
			return fmt.Sprintf("process %s has it mounted", filepath.Base(process))
		}
	}
	return ""
}
