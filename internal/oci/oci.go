// Package oci packs files as an OCI image archive, without a container engine.
package oci

import (
	"archive/tar"
	"bytes"
	"cmp"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/atomicfile"
)

// Image is one architecture's.
type Image struct {
	Architecture string
	// Files maps a path in the image to the file to take it from.
	Files      map[string]string
	Entrypoint []string
	// Env has the variables besides PATH.
	Env []string
	// Uncompressed is quicker to load where CPU is dearer than space.
	Uncompressed bool
}

func (i *Image) layer() (v1.Layer, error) {
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, name := range slices.Sorted(maps.Keys(i.Files)) {
		content, err := os.ReadFile(i.Files[name])
		if err != nil {
			return nil, err
		}
		if err := w.WriteHeader(&tar.Header{Name: strings.TrimPrefix(name, "/"), Mode: 0o755, Size: int64(len(content))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(content); err != nil {
			return nil, err
		}
	}
	if err := w.Close(); err != nil || i.Uncompressed {
		return static.NewLayer(b.Bytes(), types.OCIUncompressedLayer), err
	}
	return tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(b.Bytes())), nil }, tarball.WithMediaType(types.OCILayer))
}

func (i *Image) build() (v1.Image, error) {
	layer, err := i.layer()
	if err != nil {
		return nil, err
	}
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON),
		&v1.ConfigFile{Architecture: i.Architecture, OS: "linux", RootFS: v1.RootFS{Type: "layers"},
			Config: v1.Config{Entrypoint: i.Entrypoint, Env: append([]string{"PATH=/usr/bin"}, i.Env...)}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, layer)
}

// Write saves the images as one multi-arch image with the given tag or full name.
func Write(archive, name string, images ...Image) error {
	index := v1.ImageIndex(empty.Index)
	for _, i := range images {
		image, err := i.build()
		if err != nil {
			return err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image,
			Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: i.Architecture}}})
	}
	dir, err := os.MkdirTemp("", "oci-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	path, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	if err := path.AppendIndex(index, layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": name})); err != nil {
		return err
	}
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	if err := cmp.Or(w.AddFS(os.DirFS(dir)), w.Close()); err != nil {
		return err
	}
	return atomicfile.Write(archive, b.Bytes(), 0o644)
}
