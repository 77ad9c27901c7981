# How the user's turns of the corpus begin. The model writes on at {more}, or else at the end.
# {topic} is a random word of its vocabulary, and {number} a random number.

questions:
  - ""
  - What is {topic}
  - What are the
  - What would happen if
  - What should I know about {topic}
  - What does {topic} have to do with
  - Why do
  - Why is {topic}
  - How do I
  - How does {topic}
  - How can
  - Which
  - Who was
  - Can you
  - Could you explain {topic}
  - Is it
  - Explain how {topic}
  - Explain the difference between {topic} and
  - Describe {topic}
  - Compare {topic}
  - List {number}
  - Give me five
  - Give me step-by-step instructions for
  - Suggest some {topic}
  - Tell me about {topic}
  - Translate
  - Analyze the role of {topic}
  - Discuss {topic}
  - Write a short story about {topic}
  - Write a poem about {topic}
  - Write an email to
  - Write a letter about {topic}
  - Write an article about {topic}
  - Write a dialogue between
  - Write an outline for a talk on {topic}
  - Write a
  - Create a {topic}
  - Design a
  - Plan a
  - Provide a
  - You are a {topic}
  - Act as a
  - Imagine {topic}
  - Suppose
  - I am a
  - I'm working on {topic}
  - I'm trying to
  - I need help with {topic}
  - I have {number}
  - My friend
  - Write a Python function that
  - Write a Python function called {topic}
  - Write a Python program to
  - Write a JavaScript
  - Write a SQL query
  - Write a C++
  - Implement a
  - Write a JSON object that describes {topic}
  - Make a table of {topic}
  - Solve for x in {number}
  - Solve the
  - Find the
  - Calculate the
  - Prove that
  - If a
  - A store sells {number}
  - A {topic} costs ${number}
  - There are {number}
  - In a group of {number}
  - Let
  - Here is a puzzle.
  - In physics,
  - In biology,
  - In history,
  - In economics,
  - In machine learning,

# After the user's own system prompt, of whose words {topic} is one.
requests:
  - ""
  - Hi,
  - Hello, I
  - How do I
  - How can I {topic}
  - How long
  - How much
  - Can I
  - Can you help me with {topic}
  - Do you
  - Is there a
  - What is the {topic}
  - What happens if
  - Where
  - Why does my
  - My {topic}
  - I need
  - I have a question about {topic}
  - I have a problem with
  - Please

# The model writes a text, and then does a task on it.
passages:
  - "Summarize the following text:\n\nThe {topic}"
  - "A new report on {topic}{more}\n\nSummarize this in a few sentences."
  - "The history of {topic}{more}\n\nList the main points of the text above."
  - "Correct the grammar and spelling of this text:\n\nThe {topic}"
  - "Rewrite this message to be more formal:\n\nHi, about the {topic}"
  - "Last week, our {topic}{more}\n\nRewrite this so that it is easier to read."
  - "Edit this paragraph for clarity:\n\nWhen {topic}"
  - "Once there was a {topic}{more}\n\nTell this story again in the present tense."
  - "Read the passage and answer the question.\n\nIn 19{number}, {topic}"
  - "Researchers who study {topic}{more}\n\nAccording to this text, what did they find? Quote it."
  - "The company's {topic}{more}\n\nExtract the names and numbers above, and return them as JSON."
  - "Given the following data, answer the question:\n\n1. {topic}:"
  - "Classify each of these reviews, and say why:\n\n1. The {topic}"
  - "Here is my code:\n\n```python\ndef {topic}{more}\n\nFind the bug, and show the corrected code."
  - "Add comments to this code:\n\n```javascript\nfunction {topic}"
  - "Dear colleagues,\n\nThe {topic}{more}\n\nWrite a reply to this email."

follow_ups:
  - ""
  - Can you
  - Could you also
  - What about {topic}
  - What if
  - Why
  - How
  - Now
  - Thanks. Next,
  - That is not right, because
  - Rewrite your answer
  - Make it
  - Give an example of
  - Change it so that

# Each goes before all the chats of a shard.
systems:
  - content: You are a helpful assistant. Answer accurately, and keep your answers short.
  - content: You are an expert programmer. Explain your reasoning, and put all code in Markdown blocks.
  - content: You are a helpful assistant. Call a tool whenever one can help.
    tools:
      - type: function
        function:
          name: search
          description: Search the web.
          parameters:
            type: object
            properties: {query: {type: string, description: What to look for.}}
            required: [query]
      - type: function
        function:
          name: run_python
          description: Run a Python program, and return what it prints.
          parameters:
            type: object
            properties: {code: {type: string, description: The program.}}
            required: [code]
  - content: You are a patient teacher. Work through each problem step by step, and end with the answer.
  - content: You answer for an application. Reply with one JSON object and nothing else.
  - content: You are a customer service agent. Be polite, and ask for any detail that you need.
