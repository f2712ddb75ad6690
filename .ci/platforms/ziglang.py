"""Under Wine, `python -m ziglang` runs this file, which passes its arguments to Zig for Linux.

Zig for Windows locks and renames files through calls that Wine 8 lacks. Both are cross-compilers,
and the arguments name the target.
"""

import ctypes
import os
import sys

# Wine's drive Z: is the root of the file system.
arguments = [os.environ["LINUX_ZIG"], *sys.argv[1:]]
arguments = [word.replace("Z:\\", "/").replace("\\", "/").encode() for word in arguments]
spawn = ctypes.WinDLL("ntdll")["__wine_unix_spawnvp"]
sys.exit(spawn((ctypes.c_char_p * (len(arguments) + 1))(*arguments), True))
