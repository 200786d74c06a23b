// Command image packs folders named for their architectures as the project's
// image. The Dockerfile gives the same; change them together.
package main

import (
	"flag"
	"log"
	"path/filepath"

	"github.com/rdma-cm-plugin/rdma-cm-plugin/internal/oci"
)

func main() {
	output := flag.String("o", "image.tar", "the archive to write")
	name := flag.String("tag", "devel", "the image's tag, which the chart expects to be its appVersion")
	flag.Parse()
	var images []oci.Image
	for _, dir := range flag.Args() {
		image := oci.Image{Architecture: filepath.Base(dir), Entrypoint: []string{"/usr/bin/rdma-cm-plugin"}, Files: map[string]string{}}
		for _, file := range []string{"rdma-cm-plugin", "rdma-cm-plugin-cni", "rdma-cm-plugin-controller", "librdma-cm-preload.so"} {
			image.Files["/usr/bin/"+file] = filepath.Join(dir, file)
		}
		images = append(images, image)
	}
	if err := oci.Write(*output, *name, images...); err != nil {
		log.Fatal(err)
	}
}
