// An operation's lifecycle as a Restate workflow of four empty steps.
// The request is stored once, as the workflow's input, and the result once, as a step's output.
// The environment gives PORT, and the JSON of RESULT.

import { createServer } from "node:http2";

import { createEndpointHandler, workflow, type WorkflowContext } from "@restatedev/restate-sdk";

const result: unknown = JSON.parse(process.env.RESULT ?? "");

const lifecycle = workflow({
  name: "lifecycle",
  handlers: {
    run: async (context: WorkflowContext, request: object): Promise<boolean> => {
      await context.run("stage", () => undefined);
      await context.run("submitted", () => "task-1");
      await context.run("settle", () => result);
      await context.run("publish", () => undefined);
      return "purchases" in request;
    },
  },
});

createServer(createEndpointHandler({ services: [lifecycle] })).listen(Number(process.env.PORT), "127.0.0.1");
