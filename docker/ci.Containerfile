# kbuild as a CI job image, for jobs that can start no container. It holds the lock's toolchain, torch's
# headers, Python, git and kbuild, and `kbuild build` builds in place as any user:
#
#   kbuild image --ci --out context && docker build --file context/Containerfile context
FROM scratch
ADD toolchain.tar /
ADD kbuild.tar /
ENV PATH=/opt/python/bin:/opt/kbuild/bin:/usr/bin \
    HOME=/tmp \
    KBUILD_CACHE_DIR=/var/cache/kbuild \
    LANG=C.UTF-8 \
    SSL_CERT_FILE=/opt/python/ssl/cacert.pem
CMD ["bash"]
