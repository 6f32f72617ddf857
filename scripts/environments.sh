# Python environments for the scripts. Mooncake and kvferry both provide the package `mooncake`,
# so they never share one. Source this from the root of the repository.

ENVIRONMENTS="$PWD/target/environments"

# make_environment NAME PIP_ARGUMENTS...
make_environment() {
    local pip="$ENVIRONMENTS/$1/bin/pip"
    [ -x "$pip" ] || python3 -m venv "$ENVIRONMENTS/$1"
    "$pip" install --quiet --disable-pip-version-check "${@:2}"
}

install_kvferry() {
    make_environment "$1" --force-reinstall --no-deps .
}

install_debian_packages() {
    echo "Installing $*"
    local sudo=()
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" apt-get install -y -qq --no-install-recommends "$@"
}

make_mooncake_environment() {
    make_environment mooncake mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
    "$ENVIRONMENTS/mooncake/bin/python" -c 'import mooncake.engine' 2>/dev/null ||
        install_debian_packages libibverbs1 libnuma1 libcurl4
}

install_services() {
    hash etcd etcdctl redis-server redis-cli openssl 2>/dev/null ||
        install_debian_packages etcd-server etcd-client redis-server openssl
}

# For hosts that are network namespaces.
install_network_tools() {
    hash ip tc nft 2>/dev/null || install_debian_packages iproute2 nftables
}

# The VM, and the header against which the tests check our declarations.
install_soft_roce() {
    { [ -e /usr/include/infiniband/verbs.h ] && scripts/roce-vm true 2>/dev/null; } ||
        install_debian_packages qemu-system-x86 busybox-static cpio kmod iproute2 \
            ibverbs-providers libibverbs-dev
}

# ACL's and CUDA's headers, which their licences keep out of the repository.
VENDOR_HEADERS="$PWD/target/headers"

download_vendor_headers() {
    [ ! -d "$VENDOR_HEADERS" ] || return 0
    "$ENVIRONMENTS/mooncake/bin/pip" download --quiet --disable-pip-version-check --no-deps \
        --only-binary=:all: --python-version 3.11 --dest "$VENDOR_HEADERS.new" \
        torch-npu==2.14.0 nvidia-cuda-runtime-cu12==12.9.79
    for wheel in "$VENDOR_HEADERS.new"/*.whl; do
        python3 -m zipfile --extract "$wheel" "$VENDOR_HEADERS.new"
    done
    mv "$VENDOR_HEADERS.new" "$VENDOR_HEADERS"
}
