// Package policyfile reads the agent's policy from a file. The CNI plugin, which gets a network's in JSON, does not import it.
package policyfile

import (
	"errors"
	"fmt"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/policy"
	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/yamlfile"
)

// Read reads a policy in YAML or JSON.
func Read(path string) (*policy.Policy, error) {
	source, err := yamlfile.Read(path, "pkey")
	if err == nil && string(source) == "null" {
		// An editor that truncates before it writes must not open the doors meanwhile.
		err = errors.New(`it is empty; write "default: allow" to allow everything`)
	}
	var p *policy.Policy
	if err == nil {
		p, err = policy.Parse(source)
	}
	if err != nil {
		return nil, fmt.Errorf("policy file %s: %w", path, err)
	}
	return p, nil
}
