"""C programs that use exported models, for this machine and for emulated ones."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs" / "c.md"
EXAMPLE = re.search(r"```c\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]

FILTER = r"""
// Runs a model of one input and one output, from the standard input to the standard output.
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

int main(int argc, char **argv) {
    int64_t sizes[8] = {0};
    for (int i = 1; i < argc; i++) sizes[i - 1] = atol(argv[i]);
    net_model *model = net_open("net.weights", 2);
    if (!model) return fputs(net_error(errno), stderr), 1;
    net_tensor in, out;
    if (net_input(model, sizes, 0, &in) || net_output(model, sizes, 0, &out)) return 2;
    void *x = malloc(in.bytes), *y = malloc(out.bytes);
    const void *inputs[] = {x};
    if (!fread(x, in.bytes, 1, stdin) || net_run(model, sizes, inputs, &y)) return 3;
    net_close(model);
    return !fwrite(y, out.bytes, 1, stdout);
}
"""

LIFE_CYCLE = r"""
// Opens, runs and closes a model, and fails to open it, 100 times. Nothing may be left over.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include "net.h"

static float x[3 * 64 * 64], y[10], first[10];
static const void *inputs[] = {x};
static void *outputs[] = {y};

static int entries(const char *path) {
    DIR *folder = opendir(path);
    int count = 0;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

static int mappings_of_weights(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[4096];
    int count = 0;
    while (fgets(line, sizeof line, maps)) count += strstr(line, ".weights") != NULL;
    fclose(maps);
    return count;
}

int main(void) {
    int files = entries("/proc/self/fd"), threads = entries("/proc/self/task");
    for (int i = 0; i < 100; i++) {
        net_model *model = net_open("net.weights", i % 3);
        assert(model && mappings_of_weights() == 1);
        assert(net_run(model, NULL, inputs, outputs) == NET_OK);
        if (!i) memcpy(first, y, sizeof y);
        assert(!memcmp(first, y, sizeof y));
        if (i == 2) {  // a child has the model, but not its threads
            int status;
            if (!fork()) {
                memset(y, 0, sizeof y);
                status = net_run(model, NULL, inputs, outputs);
                net_close(model);
                _exit(status || memcmp(first, y, sizeof y));
            }
            assert(wait(&status) > 0 && status == 0);
        }
        net_close(model);
        assert(!net_open("damaged.weights", 2) && errno == EBADMSG);
    }
    // A thread that has been joined is listed for a moment longer.
    const struct timespec moment = {0, 1000000};
    for (int i = 0; i < 5000 && entries("/proc/self/task") > threads; i++) nanosleep(&moment, NULL);
    assert(entries("/proc/self/fd") == files && entries("/proc/self/task") == threads);
    return mappings_of_weights();
}
"""

ALLOCATIONS = r"""
// Counts what the object allocates. It is linked with --wrap for each of these functions.
#include <assert.h>
#include <stdlib.h>
#include "net.h"

static long calls, mapped;
static int refuses;
void *__real_calloc(size_t, size_t), *__real_mmap(void *, size_t, int, int, int, long);
int __real_munmap(void *, size_t);

void *__wrap_calloc(size_t count, size_t size) {
    return calls++, refuses ? NULL : __real_calloc(count, size);
}
void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int file, long offset) {
    if (refuses) return (void *)-1;
    return calls++, mapped += bytes, __real_mmap(at, bytes, protection, flags, file, offset);
}
int __wrap_munmap(void *at, size_t bytes) { return mapped -= bytes, __real_munmap(at, bytes); }

static int run(net_model *model, int64_t batch) {
    static float x[4 * 3 * 64 * 64], y[4 * 10];
    const int64_t sizes[] = {batch, 64, 64};
    const void *inputs[] = {x};
    void *outputs[] = {y};
    return net_run(model, sizes, inputs, outputs);
}

int main(void) {
    net_model *model = net_open("net.weights", 2);
    for (int64_t batch = 1; batch <= 4; batch += 3) {
        refuses = 1;
        assert(run(model, batch) == NET_NO_MEMORY);
        refuses = 0;
        assert(run(model, batch) == NET_OK);
    }
    long warm = calls;
    for (int i = 0; i < 20; i++) assert(run(model, 1 + i % 4) == NET_OK);
    assert(calls == warm && mapped > 0);
    net_close(model);
    return mapped != 0;
}
"""
