// What TVM's RPC protocol cannot ask of a board, as a module that any of its servers can load.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>

#define FUNCTION(name) \
  int __tvm_ffi_##name(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)

// TVM's own download trusts a file's size, which is zero under /proc.
static int read_file(const char* path, TVMFFIAny* result) {
  static char text[1 << 16];
  FILE* file = fopen(path, "r");
  size_t size = file ? fread(text, 1, sizeof text, file) : 0;
  if (file) fclose(file);
  return TVMFFIBytesFromByteArray(&(TVMFFIByteArray){text, size}, result);
}

FUNCTION(cpuinfo) { return read_file("/proc/cpuinfo", result); }

FUNCTION(maps) { return read_file("/proc/self/maps", result); }

FUNCTION(cores) {
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = cores};
  return 0;
}

// TVM reads these when it starts its pool. Threads stay unpinned, as in a saved model's runtime.
FUNCTION(allow_threads) {
  char threads[24];
  snprintf(threads, sizeof threads, "%ld", (long)args[0].v_int64);
  setenv("TVM_NUM_THREADS", threads, 1);
  setenv("TVM_BIND_THREADS", "0", 1);
  return 0;
}
