// TVM's RPC server on standard input and output. It opens no socket, and ends with its input.
#include <string.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

static int send_bytes(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  const TVMFFIByteArray* bytes = args[0].v_ptr;
  ssize_t sent = write(STDOUT_FILENO, bytes->data, bytes->size);
  if (sent < 0) _exit(0);
  *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = sent};
  return 0;
}

static int receive_bytes(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  static char buffer[1 << 16];
  size_t wanted = args[0].v_int64;
  ssize_t received = read(STDIN_FILENO, buffer, wanted < sizeof buffer ? wanted : sizeof buffer);
  if (received <= 0) _exit(0);
  return TVMFFIBytesFromByteArray(&(TVMFFIByteArray){buffer, received}, result);
}

static int same_path(void* self, const TVMFFIAny* args, int32_t count, TVMFFIAny* result) {
  return TVMFFIAnyViewToOwnedAny(args, result);
}

static TVMFFIObjectHandle wrap(TVMFFISafeCallType call) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionCreate(NULL, call, NULL, &function);
  return function;
}

static TVMFFIObjectHandle find(const char* name) {
  TVMFFIObjectHandle function;
  TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  return function;
}

static void publish(const char* name, TVMFFIObjectHandle function) {
  TVMFFIFunctionSetGlobal(&(TVMFFIByteArray){name, strlen(name)}, function, 1);
}

// Not main(), whose start-up code would demand of a board a C library as new as the linker's.
#ifdef __x86_64__
__attribute__((force_align_arg_pointer))
#endif
void _start(void) {
  publish("tvm.rpc.server.workpath", wrap(same_path));
  publish("tvm.rpc.server.load_module", find("ffi.ModuleLoadFromFile"));
  TVMFFIAny result = {0}, channel[] = {
      {.type_index = kTVMFFIFunction, .v_ptr = wrap(send_bytes)},
      {.type_index = kTVMFFIFunction, .v_ptr = wrap(receive_bytes)},
  };
  _exit(TVMFFIFunctionCall(find("rpc.ServerLoop"), channel, 2, &result) != 0);
}
