# shellcheck shell=bash
# Sourced by the install scripts. use_suite NAME... sets "private" to apt options
# for a list of those Debian suites alone, which keeps their packages away from the
# machine's own, and "work" to a folder that is removed at exit.

# shellcheck disable=SC2016 # apt expands $(REPO_URI)
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
keyring=/usr/share/keyrings/debian-archive-keyring.gpg

use_suite() {
	work=$(mktemp -d)
	trap 'rm -rf "$work"' EXIT
	mkdir -p "$work"/{lists/partial,cache,debs}
	for suite in "$@"; do
		echo "deb [signed-by=$keyring] $mirror $suite main"
	done >"$work/sources.list"
	private=(-o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
		-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o APT::Sandbox::User=root)
	apt-get "${private[@]}" update -qq
}
