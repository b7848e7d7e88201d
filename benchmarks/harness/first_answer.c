// Answers one request of float32 with an exported model or, with -DONNXRUNTIME, with ONNX Runtime.
// It then prints a line, waits for the end of its standard input, and writes the first output.
// Arguments: MODEL THREADS INPUT_FILE INPUT_NAME OUTPUT_NAME OUTPUT_BYTES SIZE...

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    const char *model, *input_name, *output_name;
    int threads;
    int64_t shape[8];
    size_t rank, input_bytes, output_bytes;
    float *x;
} request;

static void require(int condition, const char *what) {
    if (!condition) fprintf(stderr, "%s failed\n", what), exit(1);
}

#ifdef ONNXRUNTIME
// Its wheel has the library but no header. These are the positions in its table of functions.
enum {
    CreateEnv = 3, CreateSession = 7, Run = 9, CreateSessionOptions = 10, SetIntraOpNumThreads = 24,
    CreateTensorWithDataAsOrtValue = 49, GetTensorMutableData = 51, CreateCpuMemoryInfo = 69,
};
enum { API_VERSION = 16, LOG_ERRORS = 3, FLOAT32 = 1 };
typedef void *(*function)();
const struct { const function *(*get_api)(uint32_t); } *OrtGetApiBase(void);
#define ORT(name, ...) require(!OrtGetApiBase()->get_api(API_VERSION)[name](__VA_ARGS__), #name)

static void *answer(const request *r) {
    void *environment, *options, *session, *memory, *input, *output = NULL, *y;
    ORT(CreateEnv, LOG_ERRORS, "", &environment);
    ORT(CreateSessionOptions, &options);
    ORT(SetIntraOpNumThreads, options, r->threads);
    ORT(CreateSession, environment, r->model, options, &session);
    ORT(CreateCpuMemoryInfo, 0, 0, &memory);
    ORT(CreateTensorWithDataAsOrtValue, memory, r->x, r->input_bytes, r->shape, r->rank, FLOAT32,
        &input);
    ORT(Run, session, NULL, &r->input_name, &input, (size_t)1, &r->output_name, (size_t)1, &output);
    ORT(GetTensorMutableData, output, &y);
    return y;
}
#else
#include "net.h"

static void *answer(const request *r) {
    net_model *model = net_open(r->model, r->threads);
    require(model != NULL, "net_open");
    const void *x = r->x;
    void *y = malloc(r->output_bytes);
    require(net_run(model, NULL, &x, &y) == NET_OK, "net_run");
    return y;
}
#endif

int main(int argc, char **argv) {
    request r = {.model = argv[1], .threads = atoi(argv[2]), .input_name = argv[4],
                 .output_name = argv[5], .input_bytes = sizeof(float), .output_bytes = atol(argv[6])};
    for (int i = 7; i < argc; i++) r.input_bytes *= r.shape[r.rank++] = atol(argv[i]);
    r.x = malloc(r.input_bytes);
    require(fread(r.x, r.input_bytes, 1, fopen(argv[3], "rb")), "reading the input");
    void *y = answer(&r);
    puts("");
    fflush(stdout);
    while (getchar() != EOF) continue;
    return !fwrite(y, r.output_bytes, 1, stdout);
}
