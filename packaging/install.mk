# Installing and packaging.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
BINDIR = $(PREFIX)/bin
INCLUDEDIR = $(PREFIX)/include
SHARE = $(DESTDIR)$(PREFIX)/share
LIB = $(DESTDIR)$(LIBDIR)
PRIVATE = $(DESTDIR)$(PREFIX)/lib/rdmaresolve
UNITS = $(DESTDIR)$(PREFIX)/lib/systemd/system
TMPFILES = $(DESTDIR)$(PREFIX)/lib/tmpfiles.d/rdmaresolve.conf
ARCH = $(or $(firstword $(subst -, ,$(TRIPLE))),$(shell uname -m))
DEB_ARCH = $(subst x86_64,amd64,$(subst aarch64,arm64,$(ARCH)))
PACKAGES = target$(TRIPLE:%=/dist)

# The newest glibc symbol version that the binaries insist on.
GLIBC = $(shell readelf -V $(OUT)/librdmaresolve.so $(OUT)/rdmaresolve | sed -n 's/.*Name: GLIBC_\([0-9.]*\) *Flags: none.*/\1/p' | sort -V | tail -1)
FILL = sed -e 's|@VERSION@|$(VERSION)|; s|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@BINDIR@|$(BINDIR)|'
REFRESH_LOADER = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || ldconfig

.PHONY: install uninstall deb rpm archive dist

# install(1) replaces a file rather than writing to it, which running programs would not survive.
install: all
	install -D $(OUT)/rdmaresolve "$(DESTDIR)$(BINDIR)/rdmaresolve"
	install -D $(OUT)/librdmaresolve.so "$(LIB)/librdmaresolve.so.$(VERSION)"
	ln -sf librdmaresolve.so.$(VERSION) "$(LIB)/librdmaresolve.so.0"
	ln -sf librdmaresolve.so.0 "$(LIB)/librdmaresolve.so"
	install -d "$(PRIVATE)"
	ln -sfr "$(LIB)/librdmaresolve.so.$(VERSION)" "$(PRIVATE)/library"
	install -D -t "$(LIB)/rdmaresolve-dlopen" $(OUT)/rdmaresolve-dlopen/librdmacm.so.1
	ln -sf librdmacm.so.1 "$(LIB)/rdmaresolve-dlopen/librdmacm.so"
	ln -sf $(STOCK) "$(LIB)/rdmaresolve-dlopen/librdmacm-stock.so.1"
	install -Dm644 -t "$(DESTDIR)$(INCLUDEDIR)" include/rdmaresolve.h
	$(FILL) pkgconfig/rdmaresolve.pc.in | install -Dm644 /dev/stdin "$(LIB)/pkgconfig/rdmaresolve.pc"
	$(FILL) packaging/rdmaresolve.service.in | install -Dm644 /dev/stdin "$(UNITS)/rdmaresolve.service"
	$(FILL) packaging/rdmaresolve-map.service.in | install -m644 /dev/stdin "$(UNITS)/rdmaresolve-map.service"
	install -m644 -t "$(UNITS)" packaging/rdmaresolve-modules.service packaging/rdmaresolve-map.timer
	for file in config config-version; do $(FILL) pkgconfig/rdmaresolve-$$file.cmake.in | \
		install -Dm644 /dev/stdin "$(LIB)/cmake/rdmaresolve/rdmaresolve-$$file.cmake"; done
	install -Dm644 packaging/tmpfiles.conf "$(TMPFILES)"
	install -Dm644 -t "$(SHARE)/doc/rdmaresolve" README.md CHANGELOG.md LICENSE packaging/rdmaresolve.conf
	install -Dm644 -t "$(SHARE)/doc/rdmaresolve/docs" docs/*
	install -Dm644 -t "$(SHARE)/doc/rdmaresolve/examples" packaging/examples/*
	sed 's|/usr/bin/rdmaresolve|$(BINDIR)/rdmaresolve|' packaging/examples/prolog | install /dev/stdin "$(SHARE)/doc/rdmaresolve/examples/prolog"
	$(FILL) packaging/modulefile.in | install -m644 /dev/stdin "$(SHARE)/doc/rdmaresolve/examples/modulefile"
	install -Dm644 -t "$(SHARE)/man/man3" packaging/rdmaresolve.3
	for call in $$(grep -oP '\brdmaresolve_\w+(?=\()' include/rdmaresolve.h); do ln -sf rdmaresolve.3 "$(SHARE)/man/man3/$$call.3"; done
	{ cat packaging/rdmaresolve.conf.5; sed '1,/^$$/d; s/^# /    /; s/^#/.B /' packaging/rdmaresolve.conf; } | \
		install -Dm644 /dev/stdin "$(SHARE)/man/man5/rdmaresolve.conf.5"
	set -e; made=$$(mktemp -d); trap 'rm -r "$$made"' EXIT; target/release/rdmaresolve manual "$$made"; \
	install -Dm644 -t "$(SHARE)/man/man1" "$$made"/*.1; \
	install -Dm644 "$$made/rdmaresolve.bash" "$(SHARE)/bash-completion/completions/rdmaresolve"; \
	install -Dm644 -t "$(SHARE)/zsh/site-functions" "$$made/_rdmaresolve"; \
	install -Dm644 -t "$(SHARE)/fish/vendor_completions.d" "$$made/rdmaresolve.fish"
	$(REFRESH_LOADER)

uninstall:
	rm -rf "$(PRIVATE)" "$(LIB)/rdmaresolve-dlopen" "$(LIB)/cmake/rdmaresolve" "$(SHARE)/doc/rdmaresolve"
	rm -f "$(DESTDIR)$(BINDIR)/rdmaresolve" "$(LIB)"/librdmaresolve.so* "$(LIB)/pkgconfig/rdmaresolve.pc" \
		"$(DESTDIR)$(INCLUDEDIR)/rdmaresolve.h" "$(UNITS)"/rdmaresolve*.service "$(UNITS)/rdmaresolve-map.timer" \
		"$(TMPFILES)" "$(SHARE)"/man/man[135]/rdmaresolve*.[135] \
		"$(SHARE)/bash-completion/completions/rdmaresolve" "$(SHARE)/zsh/site-functions/_rdmaresolve" \
		"$(SHARE)/fish/vendor_completions.d/rdmaresolve.fish"
	$(REFRESH_LOADER)

deb: MULTIARCH = /usr/lib/$(ARCH)-linux-gnu
deb: all
	rm -rf target/deb $(PACKAGES)/rdmaresolve_*_$(DEB_ARCH).deb
	$(MAKE) -s install DESTDIR=target/deb PREFIX=/usr LIBDIR=$(MULTIARCH) STOCK=$(MULTIARCH)/librdmacm.so.1
	install -d target/deb/DEBIAN
	$(FILL) -e 's|@GLIBC@|$(GLIBC)|; s|@ARCH@|$(DEB_ARCH)|' packaging/control.in >target/deb/DEBIAN/control
	echo 'activate-noawait ldconfig' >target/deb/DEBIAN/triggers
	echo '#!/bin/sh' | cat - packaging/after-install.sh | install /dev/stdin target/deb/DEBIAN/postinst
	printf '#!/bin/sh\n[ "$$1" = remove ] || exit 0\n' | cat - packaging/before-removal.sh | install /dev/stdin target/deb/DEBIAN/prerm
	dpkg-deb --root-owner-group -Zxz --build target/deb $(PACKAGES)

rpm: all
	rm -rf target/rpm
	$(MAKE) -s install DESTDIR=target/rpm/stage PREFIX=/usr LIBDIR=/usr/lib64 STOCK=/usr/lib64/librdmacm.so.1
	find target/rpm/stage ! -type d -printf '/%P\n' >target/rpm/stage.files
	rpmbuild --quiet -bb --target $(ARCH) packaging/rdmaresolve.spec -D '_topdir $(CURDIR)/target/rpm' \
		-D 'stage $(CURDIR)/target/rpm/stage' -D 'scripts $(CURDIR)/packaging' -D '_rpmdir $(CURDIR)/$(PACKAGES)' \
		-D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' -D 'package_version $(VERSION)' -D 'glibc $(GLIBC)'

archive: all
	rm -rf target/archive
	$(MAKE) -s install DESTDIR=target/archive STOCK=/usr/lib64/librdmacm.so.1
	tar -C target/archive --owner=0 --group=0 -czf $(PACKAGES)/rdmaresolve-$(VERSION)-$(ARCH).tar.gz usr

dist: all
	rm -rf target/dist && mkdir target/dist
	for arch in x86_64 aarch64; do packaging/cross $$arch $(MAKE) archive deb rpm || exit; done
	! readelf -d target/cross/*/release/librdmaresolve.so target/cross/*/release/rdmaresolve | grep PATH
