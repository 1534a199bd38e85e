// Runs MODEL on each 224 by 224 image that arrives on standard input, and writes its logits.
// ONNX Runtime's wheel has no headers, so its functions are taken by their place in the C API's
// table, which only ever grows.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
  GetErrorMessage = 2, CreateEnv = 3, DisableTelemetryEvents = 6, CreateSession = 7, Run = 9,
  CreateSessionOptions = 10, SetIntraOpNumThreads = 24, CreateTensorWithDataAsOrtValue = 49,
  GetTensorMutableData = 51, CreateCpuMemoryInfo = 69,
};
enum { API_VERSION = 16, LOG_ERRORS = 3, FLOAT = 1, CLASSES = 1000 };

typedef void* (*Function)();
struct base { const Function* (*get_api)(uint32_t); };
const struct base* OrtGetApiBase(void);
static const Function* api;

static void check(void* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", (const char*)api[GetErrorMessage](status));
  exit(1);
}

int main(int argc, char** argv) {  // MODEL INPUT_NAME OUTPUT_NAME
  static float image[3 * 224 * 224];
  int64_t shape[] = {1, 3, 224, 224};
  void *env, *options, *session, *memory, *input, *output = NULL, *logits;
  api = OrtGetApiBase()->get_api(API_VERSION);
  check(api[CreateEnv](LOG_ERRORS, "peer", &env));
  check(api[DisableTelemetryEvents](env));
  check(api[CreateSessionOptions](&options));
  check(api[SetIntraOpNumThreads](options, 1));
  check(api[CreateSession](env, argv[1], options, &session));
  check(api[CreateCpuMemoryInfo](0, 0, &memory));
  check(api[CreateTensorWithDataAsOrtValue](memory, image, sizeof image, shape, 4L, FLOAT, &input));
  while (fread(image, sizeof image, 1, stdin)) {
    check(api[Run](session, NULL, &argv[2], &input, 1L, &argv[3], 1L, &output));
    check(api[GetTensorMutableData](output, &logits));
    fwrite(logits, sizeof(float), CLASSES, stdout);
    fflush(stdout);
  }
}
