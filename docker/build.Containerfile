# The build image: exactly the lock's toolchain, with no base image and so no registry.
# The podman and docker runners import the same files by themselves. Build this one to keep it in yours:
#
#   kbuild image --out context && docker build --file context/Containerfile context
FROM scratch
ADD toolchain.tar /
ENV PATH=/opt/kbuild/bin:/usr/bin
CMD ["bash"]
