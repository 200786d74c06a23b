package release

import (
	"go/types"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

const module = "github.com/rdma-cm-plugin/rdma-cm-plugin"

// build is a way to compile. withoutCgo is the Makefile's, so that it shares the build cache.
type build struct{ cgo, tags string }

var withoutCgo, withVerbs = build{"0", BuildTags}, build{"1", "verbs"}

func (b build) load(t *testing.T, dir string, mode packages.LoadMode, patterns ...string) []*packages.Package {
	cfg := &packages.Config{Dir: dir, Mode: packages.NeedName | mode, Env: append(os.Environ(), "CGO_ENABLED="+b.cgo),
		BuildFlags: []string{"-trimpath", "-buildvcs=false", "-tags", b.tags}}
	loaded := Must(packages.Load(cfg, patterns...))(t)
	if packages.PrintErrors(loaded) > 0 {
		t.Fatalf("the packages of %s cannot be loaded", dir)
	}
	return loaded
}

func (b build) api(t *testing.T, dir string, paths []string) *apidiff.Module {
	m := &apidiff.Module{Path: module}
	for _, p := range b.load(t, dir, packages.NeedTypes, paths...) {
		m.Packages = append(m.Packages, p.Types)
	}
	return m
}

func (b build) compare(t *testing.T, source string, paths ...string) {
	for _, change := range apidiff.ModuleChanges(b.api(t, source, paths), b.api(t, Root(), paths)).Changes {
		if !change.Compatible {
			t.Error(change.Message)
		}
	}
}

func TestGoAPI(t *testing.T) {
	EachRelease(t, func(t *testing.T, r Release) {
		source := r.Source(t)
		var importable []string
		for _, p := range withoutCgo.load(t, source, 0, "./...") {
			// The CNI plugin is documented as a program, and not as a package.
			isProgram := p.Name == "main" || p.PkgPath == module+"/plugin/cni"
			if !isProgram && !strings.Contains(p.PkgPath+"/", "/internal/") {
				importable = append(importable, p.PkgPath)
			}
		}
		Contains(t, strings.Join(importable, " "), module+"/client/dat", module+"/cep")
		withoutCgo.compare(t, source, importable...)
	})
}

func TestGoAPIOfVerbs(t *testing.T) {
	if exec.Command("cc", "-fsyntax-only", "-include", "infiniband/verbs.h", "-x", "c", os.DevNull).Run() != nil {
		Skip(t, "libibverbs-dev is not installed; test/lab/install.sh installs it")
	}
	EachRelease(t, func(t *testing.T, r Release) { withVerbs.compare(t, r.Source(t), module+"/client/verbs") })
}

// The node API's types have fields that only a fault or an InfiniBand port would show in an answer.
func TestDeclaredJSONFields(t *testing.T) {
	declared := func(t *testing.T, dir string) facts {
		f, scope := facts{}, withoutCgo.load(t, dir, packages.NeedTypes, "./internal/nodeapi")[0].Types.Scope()
		for _, name := range scope.Names() {
			if declaration, isType := scope.Lookup(name).(*types.TypeName); isType && declaration.Exported() {
				f.addFields(name, declaration.Type())
			}
		}
		return f
	}
	EachRelease(t, func(t *testing.T, r Release) {
		kept(t, declared(t, r.Source(t)), declared(t, Root()), "Status has journalError", "Description.attributes.alternate has remoteLID")
	})
}

func (f facts) addFields(path string, of types.Type) {
	switch of := of.Underlying().(type) {
	case *types.Pointer:
		f.addFields(path, of.Elem())
	case *types.Slice:
		f.addFields(path+"[]", of.Elem())
	case *types.Struct:
		for i := range of.NumFields() {
			name, _, _ := strings.Cut(reflect.StructTag(of.Tag(i)).Get("json"), ",")
			switch field := of.Field(i); {
			case name == "" && field.Embedded():
				f.addFields(path, field.Type())
			case name != "" && name != "-":
				f.add("%s has %s", path, name)
				f.addFields(path+"."+name, field.Type())
			}
		}
	}
}
