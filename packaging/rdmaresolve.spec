# Packs a tree that `make rpm` has staged.
%global __os_install_post %{nil}
%global _build_id_links none

Name: rdmaresolve
Version: %{package_version}
Release: 1
Summary: Cached address and route resolution for librdmacm programs
License: MIT
AutoReqProv: no
Requires: glibc >= %{glibc}, libgcc, librdmacm, libibverbs
Recommends: libibumad
Provides: librdmaresolve.so.0()(64bit)

%description
A library that unmodified RDMA programs preload or link, so that a host asks
the InfiniBand subnet administrator for each path once, and a command that
shows what it is doing.

%install
cp -a %{stage}/. %{buildroot}

%post
/sbin/ldconfig
%include %{scripts}/after-install.sh

%preun
[ "$1" = 0 ] || exit 0
%include %{scripts}/before-removal.sh

%postun -p /sbin/ldconfig

%files -f %{stage}.files
%dir /usr/lib/rdmaresolve
%dir /usr/lib64/rdmaresolve-dlopen
%dir /usr/share/doc/rdmaresolve
%dir /usr/share/doc/rdmaresolve/docs
%dir /usr/share/doc/rdmaresolve/examples
