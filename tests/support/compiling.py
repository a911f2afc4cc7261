"""Builds the tests' own C++."""

import os
import subprocess

from paths import ROOT


def compiler():
    # Vulkan's headers come after the system's, since a prefix may hold other libraries' too.
    sdk = os.environ.get("VULKAN_SDK")
    headers = ["-idirafter", f"{sdk}/include"] if sdk else []
    return [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT}", f"-I{ROOT}/csrc", *headers]


def compile_cpp(output, *arguments):
    subprocess.run([*compiler(), *arguments, "-o", output], check=True)
