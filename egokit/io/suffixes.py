"""File name suffixes of videos and images. Importing this module does not load FFmpeg."""

import re

VIDEO_SUFFIXES = tuple(
    ".mp4 .mkv .webm .mov .avi .m4v .mts .m2ts .m2t .ts .mpg .mpeg .m2v .vob .flv .f4v .wmv .asf "
    ".ogv .3gp .3g2 .mxf .dv .divx .qt .rm .rmvb .y4m .ivf .h264 .h265 .hevc".split()
)
IMAGE_SUFFIXES = tuple(".jpg .jpeg .png .webp .bmp .tif .tiff .heic .heif .avif .jxl .thm".split())
VIDEO_SUFFIX = re.compile(f"({'|'.join(map(re.escape, VIDEO_SUFFIXES))})$", re.IGNORECASE)


def has_video_suffix(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def strip_video_suffix(name: str) -> str:
    """Return `name` without a final video suffix. Other dots are kept."""
    return VIDEO_SUFFIX.sub("", name)
