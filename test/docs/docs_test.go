// Package docs checks the manual's links and commands, and what go doc shows of the packages that programs read.
package docs

import (
	"go/ast"
	"go/doc"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/rdma-cm-plugin/rdma-cm-plugin/test/harness"
)

var (
	fencedCode = regexp.MustCompile("(?s)```.*?```")
	link       = regexp.MustCompile(`\]\(([^)#]*)(?:#([^)]+))?\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)`)
	notInName  = regexp.MustCompile(`[^\w -]`)
)

func prose(t *testing.T, page string) string {
	return fencedCode.ReplaceAllString(string(Must(os.ReadFile(page))(t)), "")
}

// anchors are a page's headings as GitHub names them.
func anchors(t *testing.T, page string) (names []string) {
	for _, h := range heading.FindAllStringSubmatch(prose(t, page), -1) {
		name := notInName.ReplaceAllString(strings.ToLower(h[1]), "")
		names = append(names, strings.ReplaceAll(name, " ", "-"))
	}
	return names
}

func TestLinks(t *testing.T) {
	manual, index := Must(filepath.Glob(Root()+"/docs/*.md"))(t), prose(t, Root()+"/README.md")
	for _, page := range manual {
		Contains(t, index, "(docs/"+filepath.Base(page)+")")
	}
	for _, page := range append(manual, Must(filepath.Glob(Root()+"/*.md"))(t)...) {
		for _, l := range link.FindAllStringSubmatch(prose(t, page), -1) {
			target, anchor := page, l[2]
			if l[1] != "" {
				target = filepath.Join(filepath.Dir(page), l[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if anchor != "" && !slices.Contains(anchors(t, target), anchor) {
				t.Errorf("%s: %s has no heading %s", page, target, anchor)
			}
		}
	}
}

// exported has only what go doc shows.
func exported(t *testing.T, dir string) *doc.Package {
	positions := token.NewFileSet()
	var files []*ast.File
	for _, path := range Must(filepath.Glob(filepath.Join(Root(), dir, "*.go")))(t) {
		files = append(files, Must(parser.ParseFile(positions, path, nil, parser.ParseComments))(t))
	}
	return Must(doc.NewFromFiles(positions, files, dir, doc.PreserveAST))(t)
}

// privateName is a word such as wholeWindows, or a source file.
var privateName = regexp.MustCompile(`\b[a-z]+[A-Z]\w*|\w+\.go\b`)

// withoutParameters is a function's comment, less the names that its signature shows.
func withoutParameters(f *doc.Func) string {
	comment := f.Doc
	for _, parameter := range f.Decl.Type.Params.List {
		for _, name := range parameter.Names {
			comment = regexp.MustCompile(`\b`+name.Name+`\b`).ReplaceAllString(comment, "")
		}
	}
	return comment
}

func TestGoDoc(t *testing.T) {
	for _, dir := range []string{"cm", "cep"} {
		p := exported(t, dir)
		Contains(t, strings.Join(strings.Fields(p.Doc), " "), "The API for programs is [github.com/rdma-cm-plugin/rdma-cm-plugin/client]")
		comments, functions, constants := []string{p.Doc}, p.Funcs, p.Consts
		explained := func(name string, comment *ast.CommentGroup) {
			comments = append(comments, comment.Text())
			if ast.IsExported(name) && !strings.Contains(comment.Text(), name) {
				t.Errorf("%s: no comment explains %s", dir, name)
			}
		}
		for _, named := range p.Types {
			comments = append(comments, named.Doc)
			functions = slices.Concat(functions, named.Funcs, named.Methods)
			constants = append(constants, named.Consts...)
			if s, isStruct := named.Decl.Specs[0].(*ast.TypeSpec).Type.(*ast.StructType); isStruct {
				for _, field := range s.Fields.List {
					for _, name := range field.Names {
						explained(name.Name, field.Doc)
					}
				}
			}
		}
		for _, group := range constants {
			for _, spec := range group.Decl.Specs {
				constant := spec.(*ast.ValueSpec)
				comment := constant.Doc
				if !group.Decl.Lparen.IsValid() {
					comment = group.Decl.Doc
				}
				explained(constant.Names[0].Name, comment)
			}
		}
		for _, f := range functions {
			comments = append(comments, withoutParameters(f))
		}
		Equal(t, "the private names in "+dir, privateName.FindAllString(strings.Join(comments, "\n"), -1), nil)
	}
}
