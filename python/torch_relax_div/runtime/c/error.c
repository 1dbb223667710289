#include "internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

static _Thread_local char message[2048];

const char* trd_error(void) { return message; }

int trd_fail(const char* format, ...) {
  char text[sizeof message]; /* An argument may be the last message. */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  strcpy(message, text);
  return -1;
}

int trd_fail_with_errno(const char* subject) {
  return trd_fail("%s: %s: %m", errno == ENOMEM ? "MemoryError" : "OSError", subject);
}

int trd_fail_as_damaged(void) {
  return trd_fail("ValueError: the file is damaged, or is not one that torch_relax_div saved");
}
