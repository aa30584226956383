# Each target installs or fetches what it lacks. `make run` and `make test` are all that most people need.

SHELL := /bin/bash
.SHELLFLAGS := -o pipefail -c
export PATH := $(HOME)/.cargo/bin:$(PATH):/usr/sbin:/sbin

TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
TEST_CACHE := $(or $(TORPOR_CACHE),$(TARGET)/tmp/cache)

# The package manager that this host has, and how it is told to install.
MANAGER := $(firstword $(foreach name,apt-get dnf zypper pacman apk,$(if $(shell command -v $(name)),$(name))))
INSTALL.apt-get := apt-get install
INSTALL.dnf := dnf install
INSTALL.zypper := zypper install
INSTALL.pacman := pacman -S
INSTALL.apk := apk add

# Packages, each after a program that it brings. Lists without a package manager in their name are Debian's.
RUN_NEEDS.apt-get := cc:build-essential qemu-system-x86_64:qemu-system-x86 mkfs.ext4:e2fsprogs
RUN_NEEDS.dnf := cc:gcc,glibc-static qemu-system-x86_64:qemu-system-x86-core mkfs.ext4:e2fsprogs
RUN_NEEDS.zypper := cc:gcc,glibc-devel-static qemu-system-x86_64:qemu-x86,qemu-microvm mkfs.ext4:e2fsprogs
RUN_NEEDS.pacman := cc:base-devel qemu-system-x86_64:qemu-system-x86 mkfs.ext4:e2fsprogs
RUN_NEEDS.apk := cc:build-base qemu-system-x86_64:qemu-system-x86_64 mkfs.ext4:e2fsprogs
RUN_NEEDS := $(or $(RUN_NEEDS.$(MANAGER)),$(RUN_NEEDS.apt-get))
TEST_NEEDS := xz:xz-utils git:git sqlite3:sqlite3 mmdebstrap:mmdebstrap python3:python3-venv \
	systemd-analyze:systemd setpriv:util-linux curl:curl tinyproxy:tinyproxy-bin ssh:openssh-client rsync:rsync ip:iproute2
BENCH_NEEDS := btop:btop zstd:zstd
LINT_NEEDS := shellcheck:shellcheck
# Debian images with real programs, and the real servers that their clients are tested against.
DEBIAN_TEST_NEEDS := $(foreach kind,clients ssh machine,$(TEST_CACHE)/test-$(kind)-rootfs.tar) $(TARGET)/servers

# Installs what is missing with apt. On another host it says what to install, with the command if $(2) is set,
# which means that the list holds that host's own names.
define install
@programs=; packages=; for need in $(1); do \
	command -v "$${need%:*}" >/dev/null || { programs+=" $${need%:*}"; packages+=" $${need#*:}"; }; done; \
packages=$${packages//,/ }; \
if [ -z "$$programs" ]; then :; \
elif [ "$(MANAGER)" = apt-get ]; then \
	echo "installing$$packages"; \
	$(SUDO) apt-get -qq update; \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends $$packages; \
else \
	echo "error: these programs are missing:$$programs" >&2; \
	echo "  try: $(if $(MANAGER),$(strip $(SUDO) $(INSTALL.$(MANAGER)))$(if $(2),$$packages, PACKAGE...),installing them)" >&2; \
	exit 1; \
fi
endef

# Unpacks the Debian packages whose names match $(3) into $(TARGET)/$(1), unless the programs $(2) are there or on PATH.
# Installing them would start a service.
define unpack
@type $(2) >/dev/null 2>&1 || [ -x $(TARGET)/$(1)/usr/bin/$(firstword $(2)) ] || { \
	echo "unpacking $(1)"; \
	$(SUDO) apt-get -qq update && mkdir -p $(TARGET)/$(1) && cd $(TARGET)/$(1) && \
	apt-get -qq download $$(apt-cache pkgnames | grep -xE '$(3)') && \
	for package in *.deb; do dpkg-deb -x $$package . && rm $$package; done; }
endef

# Firecracker needs KVM. Without it, tests run inside an emulated host that has it.
HAS_KVM := $(shell grep -qwE 'vmx|svm' /proc/cpuinfo && test -w /dev/kvm && echo yes)
IN_EMULATED_HOST := CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER='$(CURDIR)/tests/emulated-host/run -'
ON_FIRECRACKER := TORPOR_BACKEND=firecracker $(if $(HAS_KVM),,$(IN_EMULATED_HOST))
# Long runs in there use an optimised build. EMULATED_PROFILE=dev saves building it.
EMULATED_PROFILE := emulated
FIRECRACKER_PROFILE := $(if $(HAS_KVM),dev,$(EMULATED_PROFILE))
RUNSC := $(TARGET)/gvisor/runsc
WITH_RUNSC := PATH="$(dir $(RUNSC)):$$PATH"
# For the targets that take BACKEND=firecracker.
ON_BACKEND := $(if $(filter firecracker,$(BACKEND)),$(ON_FIRECRACKER),$(if $(filter gvisor,$(BACKEND)),$(WITH_RUNSC)) TORPOR_BACKEND=$(or $(BACKEND),qemu))
BACKEND_PROFILE := $(if $(filter firecracker,$(BACKEND)),$(FIRECRACKER_PROFILE),dev)

# Ends a command that runs tests. It prints how many passed, failed and were skipped.
TALLY := 2>&1 | tests/tally
# Starts a `torpor` command that must not see the user's own fleet or configuration.
ISOLATED := env -u TORPOR_SOCKET -u TORPOR_TOKEN TORPOR_HOME=$(TARGET)/tmp/setup-home XDG_CONFIG_HOME=/dev/null TORPOR_BACKEND=qemu

.PHONY: run dist install-test test test-firecracker test-qemu-versions test-kvm test-systemd upgrade-test crash-test soak \
	test-debian test-sdks test-gvisor test-containers test-kubernetes test-kubelet bench assets lint run-tools test-tools

run: run-tools
	cargo build --release --locked
	$(TARGET)/release/torpor setup
	$(TARGET)/release/torpor

# A tarball to unpack over /usr/local. PROFILE=dev makes it from a debug build.
PROFILE := release
BUILT := $(TARGET)/$(PROFILE:dev=debug)
DIST := torpor-$(shell sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' Cargo.toml)-$(shell uname -m)-linux
STAGE := $(TARGET)/dist/$(DIST)
dist: run-tools
	cargo build --locked --profile $(PROFILE)
	rm -rf $(STAGE)
	install -D -t $(STAGE)/bin $(BUILT)/torpor $(BUILT)/torpor-guest
	install -D -m 644 assets/torpor.service $(STAGE)/lib/systemd/system/torpor.service
	install -D -m 644 assets/torpor.sysusers $(STAGE)/lib/sysusers.d/torpor.conf
	install -D -m 644 assets/torpor.rules $(STAGE)/lib/udev/rules.d/70-torpor.rules
	install -D -m 644 -t $(STAGE)/share/doc/torpor LICENSE README.md
	cp -r assets docs examples themes $(STAGE)/share/doc/torpor
	cd $(STAGE)/share && mkdir -p bash-completion/completions zsh/site-functions fish/vendor_completions.d && \
		../bin/torpor --config /dev/null man man/man1 && \
		../bin/torpor --config /dev/null completions bash > bash-completion/completions/torpor && \
		../bin/torpor --config /dev/null completions zsh > zsh/site-functions/_torpor && \
		../bin/torpor --config /dev/null completions fish > fish/vendor_completions.d/torpor.fish
	tar -C $(TARGET)/dist --sort=name --owner=0 --group=0 --mode=u=rwX,go=rX -czf $(STAGE).tar.gz $(DIST)
	cd $(TARGET)/dist && sha256sum $(DIST).tar.gz | tee $(DIST).tar.gz.sha256

# Uses the tarball as a new user would. FROM="tarball crate git" also builds and tries the other two ways in.
install-test: dist
	PROFILE=$(PROFILE) TARBALL=$(STAGE).tar.gz tests/install $(or $(FROM),tarball)

# Everything on QEMU, and the core promises on gVisor and Firecracker. The last is one test, which is not worth an optimised build.
test: test-tools $(RUNSC)
	{ TORPOR_BACKEND=qemu cargo test --locked && \
	$(WITH_RUNSC) TORPOR_BACKEND=gvisor cargo test --locked --test vm -- --include-ignored conformance:: gvisor:: sdks::the_newest_python_sdk_works_as && \
	if command -v firecracker >/dev/null; then $(ON_FIRECRACKER) cargo test --locked --test vm -- conformance::forks; \
	else echo "*** NOT RUN: conformance::forks on Firecracker: firecracker is not on PATH ***"; fi; } $(TALLY)

# The whole suite and a power cut. ONLY="NAME ..." runs the tests with one of those in their name.
# PART=2/3 runs the second of three parts. The power cut belongs to the last part.
PART := 1/1
IS_LAST_PART := $(filter 1,$(words $(sort $(subst /, ,$(PART)))))
FIRECRACKER_TEST := cargo test --locked --profile $(FIRECRACKER_PROFILE)
test-firecracker: test-tools $(TEST_CACHE)/test-debian-rootfs.tar
	@command -v firecracker >/dev/null || { echo "error: firecracker is not on PATH" >&2; exit 1; }
	names=$$($(FIRECRACKER_TEST) --test vm -- --list --format terse $(ONLY) | tests/part $(PART)) || exit; \
	{ $(ON_FIRECRACKER) $(FIRECRACKER_TEST) --test vm -- --exact $$names; status=$$?; \
	$(if $(ONLY),,$(if $(IS_LAST_PART),$(FIRECRACKER_TEST) --test power_cut -- --ignored &&)) exit $$status; } $(TALLY)

# The emulated host has no network, so the coding agent's image is built beforehand.
$(TEST_CACHE)/test-debian-rootfs.tar: | test-tools
	examples/coding-agent/make-rootfs.sh $@

$(TEST_CACHE)/test-%-rootfs.tar: | test-tools
	tests/make-rootfs $* $@

$(TARGET)/servers:
	tests/fetch-servers $@

# Debian 13's is static, so it runs on any host.
$(RUNSC):
	tests/unpack-debian trixie runsc $(@D)/tree
	mv $(@D)/tree/usr/bin/runsc $@
	rm -rf $(@D)/tree

# The suites that are not about a microVM's own workings, on gVisor, as each of USERS. ONLY="NAME ..." picks tests.
GVISOR_TESTS := conformance:: gvisor:: gate:: network:: boundary:: crashes:: egress:: ports:: archive::directory:: retention:: \
	metering:: observing:: standby:: commands:: access::runners::
USERS := nobody root
test-gvisor: test-tools $(RUNSC) $(TEST_CACHE)/test-debian-rootfs.tar $(TEST_CACHE)/test-clients-rootfs.tar $(TARGET)/servers
	{ status=0; for user in $(USERS); do echo "as $$user"; \
		$(WITH_RUNSC) TORPOR_BACKEND=gvisor TORPOR_TEST_KILLS=$(or $(KILLS),25) \
		CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$(CURDIR)/tests/as-user $$user" \
		cargo test --locked --test vm -- --include-ignored $(or $(ONLY),$(GVISOR_TESTS)) || status=1; done; exit $$status; } $(TALLY)

# Debian's own programs in a guest. BACKEND=firecracker runs them there.
DEBIAN_TESTS := network::clients:: boundary::clients:: machine::logins:: machine::runc:: machine::modules:: changes::ssh:: gate::coding:: \
	remote::console::
test-debian: test-tools $(TEST_CACHE)/test-debian-rootfs.tar $(DEBIAN_TEST_NEEDS)
	$(ON_BACKEND) cargo test --locked --profile $(BACKEND_PROFILE) --test vm -- --ignored $(DEBIAN_TESTS) $(TALLY)

# E2B's Python and JavaScript SDKs, the newest and the oldest, and the example of an OpenAI agent. It takes BACKEND=gvisor.
test-sdks: test-tools $(RUNSC) $(TEST_CACHE)/test-base-rootfs.tar $(TARGET)/python-agents/installed $(TARGET)/javascript/installed
	$(ON_BACKEND) cargo test --locked --test vm -- --ignored sdks:: $(TALLY)

$(TEST_CACHE)/test-base-rootfs.tar: | test-tools
	examples/e2b/make-base.sh $@

# The OpenAI Agents SDK pins the oldest Python SDK that is tested.
$(TARGET)/python-agents/installed: examples/e2b/requirements.txt | test-tools
	python3 -m venv --clear $(@D)
	$(@D)/bin/pip install -q -r $<
	touch $@

$(TARGET)/javascript/installed: tests/javascript/package.json $(TARGET)/node/bin/node
	install -D -m 644 -t $(@D) $<
	cd $(@D) && PATH="$(TARGET)/node/bin:$$PATH" npm install --silent --ignore-scripts --no-audit --no-fund
	touch $@

# The newest SDK needs a later Node than Debian has.
$(TARGET)/node/bin/node:
	@command -v micromamba >/dev/null || { echo "error: Node 22.19 or later is missing; link it to $@, or put micromamba on PATH" >&2; exit 1; }
	micromamba create -q -y -p $(TARGET)/node -c conda-forge 'nodejs>=22.19'

# Debian's Docker and Podman in a guest. BACKEND=firecracker runs it there.
test-containers: test-tools $(TEST_CACHE)/test-containers-rootfs.tar
	$(ON_BACKEND) cargo test --locked --profile $(BACKEND_PROFILE) --test vm -- --ignored machine::containers:: $(TALLY)

# Three nodes with real guests, under a real control plane on loopback. ONLY="NAME ..." picks tests.
KUBERNETES := $(TARGET)/kubernetes/bin/kube-apiserver
test-kubernetes: test-tools $(KUBERNETES)
	{ cargo test --locked --features kubernetes --lib -- cluster:: && \
	TORPOR_BACKEND=qemu cargo test --locked --features kubernetes --test kubernetes -- $(ONLY); } $(TALLY)

# The shipped image and manifests under a real kubelet and containerd, inside the emulated host.
test-kubelet: test-tools $(KUBERNETES)
	$(call install,buildah:buildah socat:socat openssl:openssl)
	cargo build --locked --profile $(EMULATED_PROFILE) --features kubernetes
	PATH="$(dir $(KUBERNETES)):$$PATH" tests/kubelet/run $(TARGET)/$(EMULATED_PROFILE:dev=debug)

$(KUBERNETES):
	@command -v micromamba >/dev/null || { echo "error: Kubernetes and etcd come from conda-forge; put micromamba on PATH" >&2; exit 1; }
	micromamba create -q -y -p $(TARGET)/kubernetes -c conda-forge 'kubernetes-server=1.34' 'kubernetes-client=1.34' etcd

# The conformance suite on each supported QEMU, and one VM through all of them, oldest first.
QEMU_VERSIONS := 7.2 10 11
QEMU_SUITE.7.2 := bookworm
QEMU_SUITE.10 := trixie
QEMU_SUITE.11 := unstable
QEMU_DIRECTORIES := $(QEMU_VERSIONS:%=$(TARGET)/qemu/%/bin)
test-qemu-versions: test-tools $(QEMU_DIRECTORIES)
	@[ "$$(id -u)" != 0 ] || [ -n "$$TORPOR_UNCONFINED" ] || setpriv --reuid 65534 --regid 65534 --clear-groups test -x $(TARGET)/qemu || { \
		echo "error: root's VMMs run as other users, who cannot reach $(TARGET)/qemu" >&2; \
		echo "  try: another CARGO_TARGET_DIR, or TORPOR_UNCONFINED=1" >&2; exit 1; }
	{ status=0; export TORPOR_BACKEND=qemu; \
	for version in $(QEMU_VERSIONS); do echo "QEMU $$version"; \
		PATH=$(TARGET)/qemu/$$version/bin:$$PATH TORPOR_TEST_VMM_VERSION=$$version \
		cargo test --locked --test vm -- conformance:: || status=1; done; \
	TORPOR_TEST_QEMU_VERSIONS="$(QEMU_VERSIONS)" cargo test --locked --test vm -- --ignored qemu_versions:: && exit $$status; } $(TALLY)

$(TARGET)/qemu/%/bin:
	tests/fetch-qemu $(QEMU_SUITE.$*) $* $(TARGET)/qemu/$*

# The conformance suite on QEMU with KVM. It runs in the emulated host, as root, with a /dev/kvm that is root's alone.
test-kvm: test-tools
	TORPOR_BACKEND=qemu TORPOR_TEST_ACCELERATOR=kvm $(IN_EMULATED_HOST) \
		cargo test --locked --profile $(EMULATED_PROFILE) --test vm -- --include-ignored $(or $(ONLY),conformance:: kvm::) $(TALLY)

# Installs what `make dist` ships in the emulated host, under a real systemd, which is then shut down and booted again.
test-systemd: test-tools
	$(MAKE) dist PROFILE=$(EMULATED_PROFILE)
	TORPOR_TEST_DIST=$(STAGE) cargo test --locked --test systemd -- --ignored $(TALLY)

# The released commit fills a home, and the current code then uses all of it.
RELEASED_COMMIT := c60c94b
RELEASED := $(TARGET)/released/$(RELEASED_COMMIT)
upgrade-test: test-tools $(RELEASED)/bin/torpor
	$(ISOLATED) TORPOR_CACHE=$(RELEASED)/cache $(RELEASED)/bin/torpor setup
	TORPOR_TEST_RELEASED=$(RELEASED) TORPOR_BACKEND=qemu cargo test --locked --test upgrade -- --ignored $(TALLY)

# Builds the commit $(1) from git history, with the cargo profile $(2), into the directory $(3).
define build_commit
@git cat-file -e '$(1)^{commit}' || { echo "error: this checkout lacks the commit $(1); try: git fetch --unshallow" >&2; exit 1; }
rm -rf $(3)/source && mkdir -p $(3)/source
git archive $(1) | tar -x -C $(3)/source
cd $(3)/source && CARGO_TARGET_DIR=$(3)/build cargo build --locked --profile $(2)
install -D -t $(3)/bin $(3)/build/$(2:dev=debug)/torpor-guest $(3)/build/$(2:dev=debug)/torpor
rm -rf $(3)/source $(3)/build
endef

$(RELEASED)/bin/torpor: | run-tools
	$(call build_commit,$(RELEASED_COMMIT),dev,$(RELEASED))

$(TARGET)/earlier/%/bin/torpor: | run-tools
	$(call build_commit,$*,release,$(TARGET)/earlier/$*)

# KILLS and SEED vary it. BACKEND=firecracker or BACKEND=gvisor runs it there.
crash-test: test-tools $(if $(filter gvisor,$(BACKEND)),$(RUNSC))
	TORPOR_TEST_KILLS=$(or $(KILLS),300) TORPOR_TEST_SEED=$(or $(SEED),1) $(ON_BACKEND) \
		cargo test --locked --profile $(BACKEND_PROFILE) --test vm -- --ignored --nocapture seeded_random_kills $(TALLY)

# Random verbs from several clients, with kills. MINUTES and SEED vary it. BACKEND=firecracker runs it there.
soak: test-tools
	TORPOR_TEST_MINUTES=$(or $(MINUTES),30) TORPOR_TEST_SEED=$(or $(SEED),1) $(ON_BACKEND) \
		cargo test --locked --profile $(BACKEND_PROFILE) --test vm -- --ignored --nocapture soak:: $(TALLY)

# ONLY=NAME and BACKEND=firecracker narrow and move it. EARLIER=COMMIT also compares a default guest with that commit's.
# TRACE=FILE.csv names the calls that --idle auto is tried on.
EARLIER_BUILD := $(if $(EARLIER),$(TARGET)/earlier/$(EARLIER))
bench: test-tools $(RUNSC) $(KUBERNETES) $(TEST_CACHE)/test-clients-rootfs.tar $(TEST_CACHE)/test-debian-rootfs.tar $(EARLIER_BUILD:%=%/bin/torpor)
	$(call install,$(BENCH_NEEDS))
	$(if $(filter firecracker,$(BACKEND)),$(ON_FIRECRACKER) EMULATED_MEMORY=12G) $(EARLIER_BUILD:%=TORPOR_BENCH_EARLIER=%) \
		$(WITH_RUNSC) $(if $(TRACE),TORPOR_BENCH_TRACE=$(abspath $(TRACE))) cargo test --locked --release --features kubernetes --test bench -- --ignored --nocapture --test-threads 1 --quiet $(ONLY)
	$(if $(filter-out history,$(ONLY)),,cargo test --locked --lib -- --ignored --nocapture --quiet a_week_of_history)

# Records the pictures in assets/ from torpor demo.
assets: test-tools
	cargo test --locked --release --test console -- --ignored --nocapture record_the_assets

lint: test-tools
	$(call install,$(LINT_NEEDS))
	cargo fmt --check
	cargo check --locked --all-features
	cargo clippy --locked --all-targets --all-features -- -D warnings
	git grep -lIE '^#!.*(sh|bash)$$' -- ':!*.rs' | xargs shellcheck
	$(TARGET)/python/bin/ruff check tests examples/e2b

run-tools:
	$(call install,$(RUN_NEEDS),own names)
	@command -v cargo >/dev/null || { echo "error: Rust 1.95 or later is needed; get it from https://rustup.rs" >&2; exit 1; }

test-tools: run-tools
	$(call install,$(TEST_NEEDS))
	@cmp -s tests/python/requirements.txt $(TARGET)/python/installed || { \
		echo "installing the Python clients that the tests check Torpor against"; \
		{ python3 -c 'import ensurepip' 2>/dev/null || $(SUDO) apt-get -qq install python3-venv; } && \
		python3 -m venv $(TARGET)/python && \
		$(TARGET)/python/bin/pip install -q -r tests/python/requirements.txt && \
		cp tests/python/requirements.txt $(TARGET)/python/installed; }
	$(call unpack,prometheus,promtool prometheus,prometheus|promtool)
	$(call unpack,registry,docker-registry,docker-registry)
	@# The S3 server that the archive is tested against. Debian lacks it. Without micromamba that test skips, or in CI fails.
	@command -v weed >/dev/null || [ -x $(TARGET)/seaweedfs/bin/weed ] || \
	if command -v micromamba >/dev/null; then \
		echo "installing SeaweedFS"; micromamba create -q -y -p $(TARGET)/seaweedfs -c conda-forge seaweedfs; \
	else echo "SeaweedFS is missing; put weed or micromamba on PATH" >&2; [ -z "$$CI" ]; fi
	cargo test --locked --no-run
	$(ISOLATED) TORPOR_CACHE=$(TEST_CACHE) $(TARGET)/debug/torpor setup
