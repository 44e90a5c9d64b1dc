# docker build -t vlatune .
# docker run --gpus all -v "$PWD":/data -v vlatune-cache:/home/vlatune/.cache vlatune check --model pi0
#
# torch's wheels bring CUDA, and NVIDIA's container runtime brings the driver and its EGL.
FROM python:3.12-slim-bookworm

# A compiler for Triton and LIBERO's EGL probe; EGL for a GPU, and OSMesa without one.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        cmake g++ make libegl1 libgl1 libglib2.0-0 libosmesa6 \
    && rm -rf /var/lib/apt/lists/* \
    && mkdir -p /usr/share/glvnd/egl_vendor.d \
    && echo '{"file_format_version": "1.0.0", "ICD": {"library_path": "libEGL_nvidia.so.0"}}' \
        > /usr/share/glvnd/egl_vendor.d/10_nvidia.json
ENV NVIDIA_DRIVER_CAPABILITIES=compute,graphics,utility

COPY . /src
RUN pip install --no-cache-dir "/src[vla,libero]" \
    && useradd --create-home --uid 1000 vlatune \
    && install -d -o vlatune /data /home/vlatune/.cache

USER 1000
WORKDIR /data
ENTRYPOINT ["vlatune"]
