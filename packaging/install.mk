# Installing and packaging.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
BINDIR = $(PREFIX)/bin
INCLUDEDIR = $(PREFIX)/include
SHARE = $(DESTDIR)$(PREFIX)/share
LIB = $(DESTDIR)$(LIBDIR)
PRIVATE = $(DESTDIR)$(PREFIX)/lib/rdmaresolve
UNIT = $(DESTDIR)$(PREFIX)/lib/systemd/system/rdmaresolve.service
TMPFILES = $(DESTDIR)$(PREFIX)/lib/tmpfiles.d/rdmaresolve.conf

# The newest glibc symbol version that the binaries insist on.
GLIBC = $(shell readelf -V $(OUT)/librdmaresolve.so $(OUT)/rdmaresolve | sed -n 's/.*Name: GLIBC_\([0-9.]*\) *Flags: none.*/\1/p' | sort -V | tail -1)
FILL = sed -e 's|@VERSION@|$(VERSION)|; s|@LIBDIR@|$(LIBDIR)|; s|@INCLUDEDIR@|$(INCLUDEDIR)|; s|@BINDIR@|$(BINDIR)|'
REFRESH_LOADER = [ -n "$(DESTDIR)" ] || [ "$$(id -u)" != 0 ] || ldconfig

.PHONY: install uninstall deb rpm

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
	$(FILL) packaging/rdmaresolve.service.in | install -Dm644 /dev/stdin "$(UNIT)"
	install -Dm644 packaging/tmpfiles.conf "$(TMPFILES)"
	install -Dm644 -t "$(SHARE)/doc/rdmaresolve" README.md CHANGELOG.md LICENSE packaging/rdmaresolve.conf
	install -Dm644 -t "$(SHARE)/doc/rdmaresolve/docs" docs/*
	install -Dm644 -t "$(SHARE)/man/man3" packaging/rdmaresolve.3
	set -e; made=$$(mktemp -d); trap 'rm -r "$$made"' EXIT; $(OUT)/rdmaresolve manual "$$made"; \
	install -Dm644 -t "$(SHARE)/man/man1" "$$made"/*.1; \
	install -Dm644 "$$made/rdmaresolve.bash" "$(SHARE)/bash-completion/completions/rdmaresolve"; \
	install -Dm644 -t "$(SHARE)/zsh/site-functions" "$$made/_rdmaresolve"; \
	install -Dm644 -t "$(SHARE)/fish/vendor_completions.d" "$$made/rdmaresolve.fish"
	$(REFRESH_LOADER)

uninstall:
	rm -rf "$(PRIVATE)" "$(LIB)/rdmaresolve-dlopen" "$(SHARE)/doc/rdmaresolve"
	rm -f "$(DESTDIR)$(BINDIR)/rdmaresolve" "$(LIB)"/librdmaresolve.so* "$(LIB)/pkgconfig/rdmaresolve.pc" \
		"$(DESTDIR)$(INCLUDEDIR)/rdmaresolve.h" "$(UNIT)" "$(TMPFILES)" "$(SHARE)"/man/man[13]/rdmaresolve*.[13] \
		"$(SHARE)/bash-completion/completions/rdmaresolve" "$(SHARE)/zsh/site-functions/_rdmaresolve" \
		"$(SHARE)/fish/vendor_completions.d/rdmaresolve.fish"
	$(REFRESH_LOADER)

deb: all
	rm -rf target/deb
	$(MAKE) -s install DESTDIR=target/deb PREFIX=/usr LIBDIR=/usr/lib/$(shell $(CC) -print-multiarch)
	install -d target/deb/DEBIAN
	$(FILL) -e 's|@GLIBC@|$(GLIBC)|; s|@ARCH@|$(shell dpkg --print-architecture)|' packaging/control.in >target/deb/DEBIAN/control
	echo 'activate-noawait ldconfig' >target/deb/DEBIAN/triggers
	dpkg-deb --root-owner-group --build target/deb target/

rpm: all
	rm -rf target/rpm
	$(MAKE) -s install DESTDIR=target/rpm/stage PREFIX=/usr LIBDIR=/usr/lib64 STOCK=/usr/lib64/librdmacm.so.1
	find target/rpm/stage ! -type d -printf '/%P\n' >target/rpm/stage.files
	rpmbuild --quiet -bb packaging/rdmaresolve.spec -D '_topdir $(CURDIR)/target/rpm' -D 'stage $(CURDIR)/target/rpm/stage' \
		-D '_rpmdir $(CURDIR)/target' -D '_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm' \
		-D 'package_version $(VERSION)' -D 'glibc $(GLIBC)'
